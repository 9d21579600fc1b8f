//! The kubelet's graceful shutdown: it marks its Node not ready, and stops pods with their hooks and signals.
//!
//! A kubelet learns of a shutdown only from logind, so `kube-pods` plays that on a bus of their own. It outlives the
//! kubelet, so the news comes from `kube-shutdown`, which init stops first.

use std::fs::{self, DirBuilder};
use std::io::{self, BufRead, BufReader, IoSlice, PipeReader, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use super::dbus::{self, Body};

const FOLDER: &str = "/run/kube-pods";
pub const BUS: &str = "/run/kube-pods/bus";
/// A connection here begins the shutdown, and is closed when the kubelet is done.
const TRIGGER: &str = "/run/kube-pods/shutdown";
pub const FOR_ALL_PODS: Duration = Duration::from_secs(50);
/// The last part of that.
pub const FOR_CRITICAL_PODS: Duration = Duration::from_secs(10);
/// Within the time that init gives a service to stop.
const LONGEST_DELAY: Duration = Duration::from_secs(57);
const SHUTTING_DOWN: [&str; 3] =
    ["/org/freedesktop/login1", "org.freedesktop.login1.Manager", "PrepareForShutdown"];

/// The last kubelet that asked for a delay, and a pipe that it closes when it is done.
type Inhibitor = Arc<Mutex<Option<(UnixStream, PipeReader)>>>;

fn authenticate(reader: &mut impl BufRead, mut stream: &UnixStream) -> io::Result<()> {
    for line in reader.take(4096).lines() {
        let answer = match line?.trim_start_matches('\0') {
            "BEGIN" => return Ok(()),
            "NEGOTIATE_UNIX_FD" => "AGREE_UNIX_FD",
            // Only root can reach the socket.
            line if line.starts_with("AUTH EXTERNAL") => "OK 00000000000000000000000000000001",
            _ => "REJECTED EXTERNAL",
        };
        stream.write_all(format!("{answer}\r\n").as_bytes())?;
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}

fn answer_kubelet(mut stream: &UnixStream, inhibitor: &Inhibitor) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    authenticate(&mut reader, stream)?;
    loop {
        let call = dbus::read_call(&mut reader)?;
        let body = match &*call.member {
            "Hello" => Body::Text(":1.1"),
            // The one property that it reads is InhibitDelayMaxUSec.
            "Get" => Body::Number(LONGEST_DELAY.as_secs() * 1_000_000),
            "Inhibit" => Body::Descriptor,
            _ => Body::Empty,
        };
        let reply = dbus::reply(&call, &body);
        if let Body::Descriptor = body {
            let ((ours, theirs), mut room) =
                (io::pipe()?, [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
            let descriptors = [theirs.as_fd()];
            let mut attached = SendAncillaryBuffer::new(&mut room);
            attached.push(SendAncillaryMessage::ScmRights(&descriptors));
            sendmsg(stream, &[IoSlice::new(&reply)], &mut attached, SendFlags::NOSIGNAL)?;
            *inhibitor.lock().unwrap_or_else(PoisonError::into_inner) = Some((stream.try_clone()?, ours));
        } else {
            stream.write_all(&reply)?;
        }
    }
}

fn tell_kubelet(inhibitor: &Inhibitor) -> io::Result<()> {
    let held = inhibitor.lock().unwrap_or_else(PoisonError::into_inner).take();
    let (mut stream, mut lock) = held.ok_or(io::ErrorKind::NotConnected)?;
    stream.write_all(&dbus::signal(SHUTTING_DOWN, &Body::True))?;
    lock.read(&mut [0]).map(drop)
}

/// Listens on threads of its own, which end with the process.
pub fn serve() -> io::Result<()> {
    let _ = fs::remove_dir_all(FOLDER);
    DirBuilder::new().mode(0o700).create(FOLDER)?;
    let (bus, trigger, inhibitor) =
        (UnixListener::bind(BUS)?, UnixListener::bind(TRIGGER)?, Inhibitor::default());
    let shared = inhibitor.clone();
    thread::spawn(move || {
        for stream in bus.incoming().map_while(Result::ok) {
            let inhibitor = shared.clone();
            thread::spawn(move || answer_kubelet(&stream, &inhibitor));
        }
    });
    thread::spawn(move || {
        for _waiting in trigger.incoming().map_while(Result::ok) {
            match tell_kubelet(&inhibitor) {
                Ok(()) => log::info!("the kubelet has stopped its pods"),
                Err(error) => log::warn!("cannot tell the kubelet of the shutdown: {error}"),
            }
        }
    });
    Ok(())
}

/// Has the kubelet stop its pods, and waits for that.
pub fn announce() -> Result<()> {
    let mut stream = UnixStream::connect(TRIGGER).context("kube-pods is not running")?;
    stream.set_read_timeout(Some(LONGEST_DELAY))?;
    stream.read(&mut [0]).map(drop).context("the kubelet did not stop its pods in time")
}
