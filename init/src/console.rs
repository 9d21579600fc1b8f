//! Plain lines to every console: the serial port and the screen.
//!
//! A thread of its own does the writing, so a slow or stalled terminal never holds init up.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use ashlar_formats::text::printable;
use rustix::fs::OFlags;

use crate::journal;

/// Bytes that may wait. Services' lines give way long before init's own do.
const QUEUE_FOR_SERVICES: usize = 8 << 10;
const QUEUE_FOR_INIT: usize = 256 << 10;
/// How long one line may wait for a terminal that takes nothing.
const STALL: Duration = Duration::from_secs(1);

static LINES: OnceLock<Sender<String>> = OnceLock::new();
static QUEUED: AtomicUsize = AtomicUsize::new(0);

pub fn start() {
    let (sender, lines) = channel::<String>();
    let writer = thread::Builder::new().name("console".into()).spawn(move || {
        let mut terminals = terminals();
        // The firmware may have left its last line unfinished.
        terminals.iter_mut().for_each(|terminal| write(terminal, b"\n"));
        for line in lines {
            terminals.iter_mut().for_each(|terminal| write(terminal, line.as_bytes()));
            QUEUED.fetch_sub(line.len(), Ordering::Relaxed);
        }
    });
    if writer.is_ok() {
        let _ = LINES.set(sender);
    }
}

/// The devices behind the kernel's `console=` words.
pub fn device_paths() -> Vec<String> {
    let active = fs::read_to_string("/sys/class/tty/console/active").unwrap_or_else(|_| "console".into());
    // tty0 is whichever virtual terminal is showing, and the status page has the second.
    active
        .split_whitespace()
        .map(|name| format!("/dev/{}", if name == "tty0" { "tty1" } else { name }))
        .collect()
}

fn terminals() -> Vec<File> {
    let flags = (OFlags::NOCTTY | OFlags::NONBLOCK).bits().cast_signed();
    let open = |path: String| File::options().write(true).custom_flags(flags).open(path).ok();
    device_paths().into_iter().filter_map(open).collect()
}

fn write(terminal: &mut File, mut bytes: &[u8]) {
    let deadline = Instant::now() + STALL;
    while !bytes.is_empty() && Instant::now() < deadline {
        match terminal.write(bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => thread::sleep(Duration::from_millis(10)),
            Err(_) => return,
        }
    }
}

fn enqueue(line: &str, limit: usize) {
    let Some(lines) = LINES.get() else { return eprintln!("{}", printable(line)) };
    if QUEUED.load(Ordering::Relaxed) < limit {
        let line = format!("{}\n", printable(line));
        QUEUED.fetch_add(line.len(), Ordering::Relaxed);
        let _ = lines.send(line);
    }
}

/// A line of init's own, which goes to the journal too.
pub fn say(line: &str) {
    journal::record(journal::INIT, line.strip_prefix("ashlar: ").unwrap_or(line));
    enqueue(line, QUEUE_FOR_INIT);
}

/// A line of a service's output, left out if the console is behind. It cannot pass for one of init's.
pub fn echo(service: &str, line: &str) {
    enqueue(&format!("[{service}] {line}"), QUEUE_FOR_SERVICES);
}

/// Writes at once, taking no lock: for when the rest of init cannot be relied on.
pub fn say_now(line: &str) {
    let line = format!("{}\n", printable(line));
    let mut terminals = terminals();
    if terminals.is_empty() {
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
    terminals.iter_mut().for_each(|terminal| write(terminal, line.as_bytes()));
}

/// Puts the plain log in front of the status page, for when nothing is left to draw that.
pub fn show_log() {
    let _ = fs::write("/dev/tty1", "\x1b[12;1]");
}

/// Blocks until what was said has left the machine. A stalled terminal can make that for ever.
pub fn drain() {
    while QUEUED.load(Ordering::Relaxed) > 0 {
        thread::sleep(Duration::from_millis(5));
    }
    for terminal in terminals() {
        let _ = rustix::termios::tcdrain(&terminal);
    }
}
