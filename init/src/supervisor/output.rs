//! Reads what a service prints, line by line, into the journal.
//!
//! Reading is rate-limited. A service that prints faster finds its pipe full and has to wait, which costs the
//! rest of the node nothing and loses no line.

use std::collections::VecDeque;
use std::time::Duration;

use ashlar_formats::text::printable;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until, timeout};

use crate::journal::MAX_LINE;
use crate::{console, journal};

/// The rate limit is 1,000 short lines or 256 KiB a second, and up to two seconds of it can be saved up.
const LINE_COST: Duration = Duration::from_millis(1);
const BYTE_COST: Duration = Duration::from_nanos(1_000_000_000 / (256 << 10));
const SAVINGS: Duration = Duration::from_secs(2);
/// The console is slow and shared, so it gets at most 200 lines in a burst, and then 10 a second.
const ECHO_COST: Duration = Duration::from_millis(100);
const ECHO_SAVINGS: Duration = Duration::from_secs(20);
const TAIL_LINES: usize = 10;
const TAIL_WIDTH: usize = 300;

/// Cuts a stream into lines of bounded length.
#[derive(Default)]
struct Lines {
    unfinished: Vec<u8>,
}

impl Lines {
    fn feed(&mut self, bytes: &[u8], mut line: impl FnMut(&str)) {
        for &byte in bytes {
            if byte == b'\n' || self.unfinished.len() == MAX_LINE {
                line(&String::from_utf8_lossy(
                    self.unfinished.strip_suffix(b"\r").unwrap_or(&self.unfinished),
                ));
                self.unfinished.clear();
            }
            if byte != b'\n' {
                self.unfinished.push(byte);
            }
        }
    }
}

/// Reads `pipe` until `ended`, and gives the last line that is not empty.
pub async fn last_line<T>(mut pipe: pipe::Receiver, ended: impl Future<Output = T>) -> (T, String) {
    let (mut lines, mut last, mut buffer) = (Lines::default(), String::new(), [0; 1024]);
    let mut feed = |bytes: &[u8]| {
        lines.feed(bytes, |line| {
            if !line.trim().is_empty() {
                last = printable(&line[..line.floor_char_boundary(TAIL_WIDTH)]).trim().into();
            }
        });
    };
    let mut ended = std::pin::pin!(ended);
    let end = {
        let mut read = std::pin::pin!(async {
            while let Ok(length @ 1..) = pipe.read(&mut buffer).await {
                feed(&buffer[..length]);
                tokio::task::yield_now().await;
            }
        });
        tokio::select! {
            () = &mut read => ended.await,
            end = &mut ended => {
                // A child that it left behind may hold the pipe open.
                let _ = timeout(Duration::from_millis(100), read).await;
                end
            }
        }
    };
    feed(b"\n");
    (end, last)
}

pub struct Capture {
    reader: JoinHandle<()>,
    tail: watch::Receiver<VecDeque<String>>,
    ended: watch::Sender<bool>,
}

impl Capture {
    pub fn start(service: &str, pipe: pipe::Receiver) -> Self {
        let (keep, tail) = watch::channel(VecDeque::new());
        let (ended, hurry) = watch::channel(false);
        Self { reader: tokio::spawn(read(service.to_owned(), pipe, keep, hurry)), tail, ended }
    }

    /// Reads what is left in the pipe, and gives the last lines.
    pub async fn finish(mut self) -> Vec<String> {
        self.ended.send_replace(true);
        let _ = timeout(Duration::from_secs(2), &mut self.reader).await;
        self.tail.borrow().iter().cloned().collect()
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

async fn read(
    service: String,
    mut pipe: pipe::Receiver,
    tail: watch::Sender<VecDeque<String>>,
    mut hurry: watch::Receiver<bool>,
) {
    let (mut lines, mut buffer) = (Lines::default(), [0; 1024]);
    let (mut paid_until, mut echoed_until) = (Instant::now(), Instant::now());
    loop {
        let length = pipe.read(&mut buffer).await.unwrap_or(0);
        if length == 0 && lines.unfinished.is_empty() {
            return;
        }
        let now = Instant::now();
        paid_until = paid_until.max(now) + BYTE_COST * u32::try_from(length).unwrap_or(0);
        lines.feed(if length == 0 { b"\n" } else { &buffer[..length] }, |line| {
            paid_until += LINE_COST;
            journal::record(&service, line);
            if echoed_until < now + ECHO_SAVINGS {
                echoed_until = echoed_until.max(now) + ECHO_COST;
                console::echo(&service, line);
            }
            tail.send_modify(|tail| {
                tail.push_back(printable(&line[..line.floor_char_boundary(TAIL_WIDTH)]).into());
                tail.drain(..tail.len().saturating_sub(TAIL_LINES));
            });
        });
        tokio::task::yield_now().await;
        if paid_until > Instant::now() + SAVINGS {
            tokio::select! {
                () = sleep_until(paid_until - SAVINGS) => {}
                _ = hurry.wait_for(|ended| *ended) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn lines_do_not_depend_on_how_the_bytes_arrive(text in "[ab\n]{0,40}", repeat in 0..9000usize, step in 1..5000usize) {
            let stream = format!("{text}{}\r\n", "c".repeat(repeat));
            let cut = |step| {
                let (mut lines, mut found) = (Lines::default(), Vec::new());
                stream.as_bytes().chunks(step).for_each(|chunk| lines.feed(chunk, |line| found.push(line.to_owned())));
                found
            };
            let lines = cut(step);
            prop_assert!(lines.iter().all(|line| line.len() <= MAX_LINE));
            prop_assert_eq!(lines.concat(), stream.replace(['\r', '\n'], ""));
            prop_assert_eq!(lines, cut(stream.len()));
        }
    }
}
