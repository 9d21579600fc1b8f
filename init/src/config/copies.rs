//! Saves the node's own copies of its config: one in /var, and two in turn on the ESP.
//!
//! A write that was given up on may still land. Until its place has been written again it counts as doubtful, so
//! that a config which was undone cannot come back at the next boot. No later write overtakes it, and the next one
//! follows as soon as it has ended.

use anyhow::{Context, Result, bail, ensure};
use ashlar_formats::node_config::ConfigSource;
use ashlar_formats::signed;
use ashlar_formats::storage::VolumeState;
use tokio::sync::{Mutex, Notify, oneshot};

use super::esp;
use super::ledger::Accepted;
use super::sources::{DISK_TIME, IN_STATE};
use crate::node::{Node, Origin};
use crate::storage::mirror;
use crate::{files, task};

/// Each is held for as long as a write to that place runs, even one that was given up on.
static STATE_WRITER: Mutex<()> = Mutex::const_new(());
static ESP_WRITER: Mutex<()> = Mutex::const_new(());
static LATE_WRITE_ENDED: Notify = Notify::const_new();

/// Waits until a write that was given up on has ended. What it stored may have to be replaced.
pub async fn late_write_ended() {
    LATE_WRITE_ENDED.notified().await;
}

/// Waits until no write runs.
pub async fn writes_ended() {
    drop(STATE_WRITER.lock().await);
    drop(ESP_WRITER.lock().await);
}

async fn write_alone(
    writer: &'static Mutex<()>,
    write: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<()> {
    let alone = writer.try_lock().ok().context("an earlier write of it has not finished")?;
    // The channel closes when this function stops waiting.
    let (waiter, _waiting) = oneshot::channel::<()>();
    task::blocking("saving it", DISK_TIME, move || {
        let written = write();
        drop(alone);
        if waiter.is_closed() {
            LATE_WRITE_ENDED.notify_one();
        }
        written
    })
    .await
}

/// The serials of the copies that the node has saved.
pub struct Copies {
    /// Of each of the two. None if there is no ESP that is safe to write to.
    pub esp: Option<[Option<u64>; 2]>,
    pub state: Option<u64>,
    /// Then no ticket is saved on the ESP, which is not encrypted.
    pub has_joined: bool,
    state_is_doubtful: bool,
    doubtful_on_esp: Option<usize>,
}

impl Copies {
    pub const fn new() -> Self {
        Self { esp: None, state: None, has_joined: false, state_is_doubtful: false, doubtful_on_esp: None }
    }

    pub fn on_esp(&self) -> Option<u64> {
        self.esp?.into_iter().max()?
    }

    pub fn any_is_doubtful(&self) -> bool {
        self.state_is_doubtful || self.doubtful_on_esp.is_some()
    }

    /// Writes the copies that are doubtful or older than `config`, and says which could not be. None is the image's
    /// own config, of which a copy is empty.
    pub async fn save(&mut self, node: &Node, config: Option<&Accepted>) -> Vec<String> {
        let results = [
            self.save_in_state(node, config).await.context("the node config is not saved in /var"),
            self.save_on_esp(node, config).await.context("the node config is not saved on the ESP"),
        ];
        results.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect()
    }

    async fn save_in_state(&mut self, node: &Node, config: Option<&Accepted>) -> Result<()> {
        let serial = config.map(|config| config.serial);
        if self.state < serial || self.state_is_doubtful {
            let state = node.status.borrow().storage.state;
            ensure!(state == VolumeState::Mounted, "the volume is {state}");
            let bytes = config.map(|config| config.envelope.to_bytes()).unwrap_or_default();
            self.state_is_doubtful = true;
            write_alone(&STATE_WRITER, move || files::replace(IN_STATE.as_ref(), &bytes, 0o600)).await?;
            (self.state, self.state_is_doubtful) = (serial, false);
        }
        Ok(())
    }

    async fn save_on_esp(&mut self, node: &Node, config: Option<&Accepted>) -> Result<()> {
        let Origin::Disk { disk, .. } = &node.origin else { return Ok(()) };
        let serial = config.map(|config| config.serial);
        let is_there =
            config.is_some_and(|config| config.source == ConfigSource::Esp) || self.on_esp() >= serial;
        if is_there && self.doubtful_on_esp.is_none() {
            return Ok(());
        }
        let Some(serials) = &mut self.esp else { bail!("it could not be read at boot") };
        let place = *self.doubtful_on_esp.get_or_insert(usize::from(serials[1] < serials[0]));
        let mut bytes = config.map(|config| config.envelope.to_bytes()).unwrap_or_default();
        if self.has_joined {
            signed::erase_secret(&mut bytes);
        }
        let disk = disk.clone();
        let save = move || mirror::write_esps(&disk, |partition| esp::save(partition, place, &bytes));
        write_alone(&ESP_WRITER, save).await?;
        (serials[place], self.doubtful_on_esp) = (serial, None);
        Ok(())
    }
}
