//! Reads lines that the operator types, on the serial port or at the screen.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use rustix::fs::OFlags;
use rustix::termios::{QueueSelector, tcflush};

use crate::console;

const POLL: Duration = Duration::from_millis(100);

pub struct Keyboard(Vec<File>);

impl Keyboard {
    /// What was typed before now is dropped, since it cannot be an answer.
    pub fn open() -> Self {
        let flags = (OFlags::NOCTTY | OFlags::NONBLOCK).bits().cast_signed();
        let open = |path| File::options().read(true).custom_flags(flags).open(path).ok();
        let terminals = console::device_paths().into_iter().filter_map(open);
        Self(terminals.filter(|terminal| tcflush(terminal, QueueSelector::IFlush).is_ok()).collect())
    }

    /// The terminal does the echoing and the editing, and gives one whole line to each read.
    pub async fn line(&mut self) -> String {
        let mut buffer = vec![0; 4096];
        loop {
            for terminal in &mut self.0 {
                if let Ok(length @ 1..) = terminal.read(&mut buffer) {
                    return String::from_utf8_lossy(&buffer[..length]).into_owned();
                }
            }
            tokio::time::sleep(POLL).await;
        }
    }
}
