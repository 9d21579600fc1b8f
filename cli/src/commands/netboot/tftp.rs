//! A TFTP server that only reads (RFC 1350), with blksize, timeout, tsize and windowsize (2347 to 2349, 7440).
//!
//! Block numbers wrap to 0 after 65535, which is what firmware expects.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use ashlar_formats::units::ByteSize;
use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout_at};

use super::Site;
use super::files::Served;
use super::slots::Slots;

const READ: u8 = 1;
const WRITE: u8 = 2;
const DATA: u8 = 3;
const ACK: u8 = 4;
const ERROR: u8 = 5;
const OPTIONS: u8 = 6;
/// The most that an Ethernet frame holds. Firmware copes badly with fragments.
const MAX_BLOCK: u16 = 1468;
const MAX_WINDOW: u16 = 32;
const MAX_WAIT_SECONDS: u16 = 10;
/// How often one window is sent. A peer that has never answered may be a forgery, and gets fewer.
const TRIES: u32 = 10;
const FIRST_TRIES: u32 = 3;

/// An error's code and words.
type Refusal = (u8, &'static str);

#[derive(Debug, PartialEq, Eq)]
struct Request {
    name: String,
    block: Option<u16>,
    window: Option<u16>,
    wait_seconds: Option<u16>,
    wants_size: bool,
}

impl Request {
    /// Anything but a request gets no answer, so two servers can never keep each other busy.
    fn parse(packet: &[u8]) -> Option<Result<Self, Refusal>> {
        let words = match packet {
            [0, READ, words @ ..] => words,
            [0, WRITE, ..] => return Some(Err((2, "this server only reads"))),
            _ => return None,
        };
        let words: Vec<_> = words.split(|b| *b == 0).map(String::from_utf8_lossy).collect();
        let [name, mode, options @ ..] = &words[..] else { return None };
        if !mode.eq_ignore_ascii_case("octet") {
            return Some(Err((4, "use binary (octet) mode")));
        }
        let option = |key: &str| {
            options.chunks_exact(2).find(|pair| pair[0].eq_ignore_ascii_case(key))?[1].parse::<u16>().ok()
        };
        Some(Ok(Self {
            name: name.replace('\\', "/"),
            block: option("blksize").filter(|size| *size >= 8).map(|size| size.min(MAX_BLOCK)),
            window: option("windowsize").filter(|size| *size >= 1).map(|size| size.min(MAX_WINDOW)),
            // This one can only be taken as it is, or left out.
            wait_seconds: option("timeout").filter(|seconds| (1..=MAX_WAIT_SECONDS).contains(seconds)),
            wants_size: option("tsize").is_some(),
        }))
    }

    /// The options that were taken, if any were.
    fn acceptance(&self, size: u64) -> Option<Vec<u8>> {
        let numbers = [("blksize", self.block), ("windowsize", self.window), ("timeout", self.wait_seconds)];
        let options = numbers.into_iter().filter_map(|(key, value)| Some((key, u64::from(value?))));
        let options = options.chain(self.wants_size.then_some(("tsize", size)));
        let text: String = options.map(|(key, value)| format!("{key}\0{value}\0")).collect();
        (!text.is_empty()).then(|| [&[0, OPTIONS], text.as_bytes()].concat())
    }
}

fn error_packet((code, words): Refusal) -> Vec<u8> {
    [&[0, ERROR, 0, code], words.as_bytes(), &[0]].concat()
}

fn wrapped(block: u64) -> u16 {
    (block & 0xffff) as u16
}

/// The block from `first` to `last` that an acknowledgement names.
fn acknowledged(number: u16, first: u64, last: u64) -> Option<u64> {
    Some(first + u64::from(number.wrapping_sub(wrapped(first)))).filter(|block| *block <= last)
}

pub async fn serve(site: Arc<Site>, socket: UdpSocket) {
    let (slots, mut buffer) = (Slots::default(), [0; 1024]);
    loop {
        let Ok((length, peer)) = socket.recv_from(&mut buffer).await else { continue };
        let refusal = match Request::parse(&buffer[..length]) {
            None => continue,
            Some(Err(refusal)) => refusal,
            Some(Ok(request)) if site.files.get(&request.name).is_none() => {
                site.note(peer, "refused", format_args!("there is no file {:?}", request.name));
                (1, "no such file")
            }
            Some(Ok(request)) => {
                let (site, Some(slot)) = (site.clone(), slots.take(peer)) else { continue };
                tokio::spawn(async move {
                    if let Err(error) = transfer(&site, peer, &request).await {
                        site.note(peer, "cut off", format_args!("{} by TFTP: {error}", request.name));
                    }
                    drop(slot);
                });
                continue;
            }
        };
        let _ = socket.send_to(&error_packet(refusal), peer).await;
    }
}

async fn transfer(site: &Site, peer: SocketAddr, request: &Request) -> Result<()> {
    let Some(file) = site.files.get(&request.name) else { return Ok(()) };
    let socket = UdpSocket::bind((site.link.address(), 0)).await?;
    socket.connect(peer).await?;
    let (block, window) = (request.block.unwrap_or(512).into(), u64::from(request.window.unwrap_or(1)));
    let wait = Duration::from_secs(request.wait_seconds.unwrap_or(1).into());
    let transfer = Transfer { socket, file, block, wait, acceptance: request.acceptance(file.size) };

    // The acceptance is block 0. Firmware first asks only for the size, and then hangs up.
    let mut tries = FIRST_TRIES;
    if transfer.acceptance.is_some() {
        if transfer.send(0, 0, tries).await.is_err() {
            return Ok(());
        }
        tries = TRIES;
    }
    site.note(peer, "loading", format_args!("{} by TFTP ({})", file.name, ByteSize(file.size)));
    let (mut next, last) = (1, file.size / block + 1);
    while next <= last {
        next = transfer.send(next, last.min(next + window - 1), tries).await? + 1;
        tries = TRIES;
    }
    site.note(peer, "loaded", &file.name);
    Ok(())
}

struct Transfer<'a> {
    socket: UdpSocket,
    file: &'a Served,
    block: u64,
    wait: Duration,
    acceptance: Option<Vec<u8>>,
}

impl Transfer<'_> {
    fn packet(&self, block: u64) -> Result<Vec<u8>> {
        let Some(offset) = block.checked_sub(1).map(|before| before * self.block) else {
            return Ok(self.acceptance.clone().unwrap_or_default());
        };
        let mut packet = [[0, DATA], wrapped(block).to_be_bytes()].concat();
        packet.resize(4 + usize::try_from(self.block.min(self.file.size - offset))?, 0);
        self.file.read(offset, &mut packet[4..])?;
        Ok(packet)
    }

    /// Sends a window until some of it is acknowledged, and gives the last block that is.
    ///
    /// Only silence makes it send again. Answering a repeated acknowledgement would double all later traffic.
    async fn send(&self, first: u64, last: u64, tries: u32) -> Result<u64> {
        let mut buffer = [0; 128];
        for _ in 0..tries {
            for block in first..=last {
                self.socket.send(&self.packet(block)?).await?;
            }
            let deadline = Instant::now() + self.wait;
            while let Ok(length) = timeout_at(deadline, self.socket.recv(&mut buffer)).await {
                match buffer[..length?] {
                    [0, ACK, high, low, ..] => {
                        match acknowledged(u16::from_be_bytes([high, low]), first, last) {
                            Some(block) => return Ok(block),
                            None if Instant::now() >= deadline => break,
                            None => {}
                        }
                    }
                    [0, ERROR, ..] => bail!("the machine gave up"),
                    _ => bail!("the machine sent something other than TFTP"),
                }
            }
        }
        bail!("the machine stopped answering")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn options_are_lowered_to_the_limits_or_left_out() {
        let packet = b"\0\x01/a\0OCTET\0BLKSIZE\x0065464\0windowsize\x00999\0timeout\x00255\0tsize\x000\0other\x001\0\0\0";
        let request = Request::parse(packet).unwrap().unwrap();
        assert_eq!(request.acceptance(7).unwrap(), b"\0\x06blksize\x001468\0windowsize\x0032\0tsize\x007\0");
        assert_eq!(Request::parse(b"\0\x01a\0octet\0blksize\x000\0").unwrap().unwrap().acceptance(7), None);
    }

    proptest! {
        #[test]
        fn only_a_block_of_the_window_is_acknowledged(first in 65_500..65_600u64, size in 0..32u64, block in 65_400..65_700u64) {
            let expected = (first..=first + size).contains(&block).then_some(block);
            prop_assert_eq!(acknowledged(wrapped(block), first, first + size), expected);
        }

        #[test]
        fn no_request_panics_or_stalls_a_transfer(options in "((blksize|windowsize|timeout|tsize|-?[0-9]{0,6}|\\PC)\0){0,8}", noise: Vec<u8>) {
            Request::parse(&noise);
            let packet = [b"\0\x01a\0octet\0", options.as_bytes(), &noise].concat();
            let request = Request::parse(&packet).unwrap().unwrap();
            prop_assert!(![request.block, request.window, request.wait_seconds].contains(&Some(0)));
        }
    }
}
