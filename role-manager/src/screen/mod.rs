//! The status page, on the second virtual terminal. Init's plain log stays on the first.
//!
//! Nothing is drawn unless something changed, and a screen that takes no output holds up nothing else.

mod page;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_api::identity::Identity;
use ashlar_formats::control::{LogQuery, LogRecord, Request};
use ratatui::backend::{Backend, TermionBackend};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::widgets::Widget;
use rustix::fs::OFlags;
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};

use self::page::Page;
use crate::Node;

const TERMINAL: &str = "/dev/tty2";
/// From console_codes(4): bring a virtual terminal to the front.
const SHOW_LOG: &[u8] = b"\x1b[12;1]";
const SHOW_PAGE: &[u8] = b"\x1b[12;2]";
/// Hide the cursor, and clear the screen.
const CLEAR: &[u8] = b"\x1b[?25l\x1b[0m\x1b[2J";
/// Changes are gathered for this long, and then drawn together.
const GATHER: Duration = Duration::from_millis(500);
const LOG_LINES: u32 = 48;

pub async fn run(node: Arc<Node>) -> Result<()> {
    if !node.host.path(TERMINAL).exists() {
        return Ok(());
    }
    let mut statuses = node.init.follow(Request::Status { follow: true }).await?;
    let mut page = Page { status: statuses.expect().await?, key: None, log: Vec::new() };
    let mut screen = Screen::open(&node).with_context(|| format!("cannot use {TERMINAL}"))?;
    // Services' lines are left out, so that a flood of them costs nothing here.
    let follow = |source: &str| {
        let query =
            LogQuery { source: Some(source.into()), lines: Some(LOG_LINES), follow: true, boots_ago: 0 };
        node.init.follow::<LogRecord>(Request::Logs(query))
    };
    let (mut init_log, mut kernel_log) = (follow("init").await?, follow("kernel").await?);
    let mut key = node.key.subscribe();
    key.mark_changed();
    let mut due = None;
    while !page.status.shutting_down {
        tokio::select! {
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                screen.draw(&page).await?;
                due = None;
                continue;
            }
            status = statuses.expect() => page.status = status?,
            record = init_log.expect() => page.add(record?),
            record = kernel_log.expect() => {
                page.add(record?);
                // The kernel may have printed it over the page.
                screen.shown = Buffer::default();
            }
            Ok(()) = key.changed() => page.key = key.borrow().as_ref().and_then(Identity::node_key),
        }
        due.get_or_insert_with(|| Instant::now() + GATHER);
    }
    screen.write(SHOW_LOG.into()).await
}

struct Screen {
    terminal: Arc<File>,
    /// What is on it. With another size than the terminal's, everything is drawn again.
    shown: Buffer,
    in_front: bool,
}

impl Screen {
    fn open(node: &Node) -> io::Result<Self> {
        let flags = OFlags::NOCTTY.bits().cast_signed();
        let terminal = File::options().write(true).custom_flags(flags).open(node.host.path(TERMINAL))?;
        let mut modes = tcgetattr(&terminal)?;
        modes.local_modes.remove(LocalModes::ECHO);
        tcsetattr(&terminal, OptionalActions::Now, &modes)?;
        Ok(Self { terminal: Arc::new(terminal), shown: Buffer::default(), in_front: false })
    }

    async fn draw(&mut self, page: &Page) -> Result<()> {
        let size = tcgetwinsize(&self.terminal)?;
        let area = Rect::new(0, 0, size.ws_col.min(240), size.ws_row.min(67));
        let mut bytes = Vec::new();
        if !std::mem::replace(&mut self.in_front, true) {
            bytes.extend(SHOW_PAGE);
        }
        if self.shown.area != area {
            bytes.extend(CLEAR);
            self.shown = Buffer::empty(area);
        }
        let mut next = Buffer::empty(area);
        page.render(area, &mut next);
        if next != self.shown {
            TermionBackend::new(&mut bytes).draw(self.shown.diff(&next).into_iter())?;
            self.shown = next;
            self.write(bytes).await?;
        }
        Ok(())
    }

    /// Waits for as long as someone holds the screen with Scroll Lock.
    async fn write(&self, bytes: Vec<u8>) -> Result<()> {
        let terminal = self.terminal.clone();
        Ok(spawn_blocking(move || (&*terminal).write_all(&bytes)).await??)
    }
}
