//! Storage: the disk's layout, the state volume at /var, data disks, and what an operator asks of them.
//!
//! A volume that will not open is never reformatted. The node says why, and waits.

mod block;
mod cryptsetup;
mod data;
mod ext4;
mod flags;
mod identity;
pub mod mirror;
mod partitions;
mod pcr7;
mod reseal;
mod rules;
mod seal;
mod secret;
mod state;
mod tpm;
mod trim;
mod volume;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_formats::control::Power;
use ashlar_formats::storage::{LONGEST_RESEAL_SPAN, Reseal, StorageRequest};
use serde_json::{Value, to_value};
use tokio::sync::{Mutex, MutexGuard, OnceCell};
use tokio::time::{sleep, timeout};

pub use self::data::covering;
use self::data::{Change, DataDisks};
use self::ext4::Check;
pub use self::flags::MAY_BE_WEAK;
pub use self::reseal::expect_shim;
use self::state::State;
use self::tpm::PolicyKey;
use crate::node::{Node, Origin};
use crate::process::Output;
use crate::{devices, uptime};

/// For any one step that waits on a disk.
const DISK_LIMIT: Duration = Duration::from_secs(300);
/// How long a request waits for the work before it.
const TURN_LIMIT: Duration = Duration::from_secs(120);
const REPORT_INTERVAL: Duration = Duration::from_secs(5);
/// Time for the word of a reset to reach the operator, or the cluster.
const RESET_PAUSE: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
#[error("locked: {0}")]
struct Locked(String);

/// Outlives a restart of the task, since a boot has one chance to unseal.
struct Storage {
    state: Mutex<State>,
    data: Mutex<DataDisks>,
    /// Set by a reset or the shutdown. Nothing is opened or changed afterwards.
    ended: AtomicBool,
}

static STORAGE: OnceCell<Storage> = OnceCell::const_new();

impl Storage {
    async fn get(node: &Arc<Node>) -> &'static Self {
        let new = async || Self {
            state: Mutex::new(State::new(node.clone()).await),
            data: Mutex::new(DataDisks::new(node.clone())),
            ended: AtomicBool::new(false),
        };
        STORAGE.get_or_init(new).await
    }

    /// Waits for the work before, and gives None if storage has ended meanwhile.
    async fn turn<'a, T>(&self, part: &'a Mutex<T>) -> Option<MutexGuard<'a, T>> {
        Some(part.lock().await).filter(|_| !self.ended.load(Ordering::Relaxed))
    }

    async fn request_turn<'a, T>(&self, part: &'a Mutex<T>) -> Result<MutexGuard<'a, T>> {
        let turn = timeout(TURN_LIMIT, self.turn(part)).await.ok();
        turn.context("storage is busy, perhaps checking a file system; try again later")?
            .context("the node is stopping")
    }

    async fn keep_state(&self, node: &Node, start_ms: u64) {
        let mut config = node.config.subscribe();
        let mut try_to_open = true;
        while let Some(mut state) = self.turn(&self.state).await.filter(|_| node.power.borrow().is_none()) {
            if try_to_open && !state.is_mounted() {
                // The outcome is in the status.
                let _ = state.open(Check::IfUnclean).await;
                node.end_phase("storage", start_ms);
            } else {
                state.expire().await;
                state.drop_old_recovery_copies().await;
                state.report().await;
            }
            drop(state);
            try_to_open = timeout(REPORT_INTERVAL, config.changed()).await.is_ok();
        }
    }

    async fn keep_data(&self, node: &Node) {
        node.state_mounted().await;
        // No disk is claimed under a config that the copy in /var is about to replace.
        node.until(|_| !crate::config::may_be_outdated()).await;
        let (mut config, mut devices) = (node.config.subscribe(), devices::changes());
        let mut change = Change::Config;
        while let Some(mut data) = self.turn(&self.data).await.filter(|_| node.power.borrow().is_none()) {
            data.reconcile(change).await;
            drop(data);
            change = tokio::select! {
                _ = config.changed() => Change::Config,
                _ = devices.changed() => Change::Devices,
                () = sleep(REPORT_INTERVAL) => Change::Time,
            };
        }
    }

    async fn reseal(&self, how: Reseal) -> Result<String> {
        let mut state = self.request_turn(&self.state).await?;
        let resealer = state.resealer()?;
        let (result, done) = match how {
            Reseal::NextBoot { valid_for } => {
                ensure!(
                    (Duration::from_secs(1)..=LONGEST_RESEAL_SPAN.0).contains(&valid_for.0),
                    "the weaker key slot can last from 1s to {LONGEST_RESEAL_SPAN}"
                );
                let done = format!(
                    "The next boot within {valid_for} opens the state volume whatever the firmware and Secure \
                     Boot keys are, and seals to them."
                );
                (resealer.weaken(valid_for.0).await, done)
            }
            Reseal::AddPolicyKey { pem } => {
                let key = PolicyKey::from_pem(&pem)?;
                let done = format!(
                    "Images with the policy key {} now open the state volume too. Once one of them runs, \
                     `ashlar node reseal --finish` locks the others out.",
                    key.fingerprint()
                );
                (resealer.add_policy_key(key).await, done)
            }
            Reseal::Finish => {
                let done = "The state volume is sealed to this boot and this image's policy key alone.";
                (resealer.finish().await, done.into())
            }
        };
        state.resealed(result.is_ok()).await;
        result.map(|()| done)
    }

    async fn reset(&self, node: &Arc<Node>, disks: bool, then: Power) -> Result<String> {
        let mut state = self.request_turn(&self.state).await?;
        let mut data = self.request_turn(&self.data).await?;
        let erased = async {
            if disks {
                data.check_erasable()?;
            }
            state.erase().await
        };
        erased.await?;
        // State is doomed, so the node must not go on whatever happens to the data disks.
        self.ended.store(true, Ordering::Relaxed);
        log::warn!("the state volume has been reset");
        let outcome = if disks { data.erase().await } else { Ok(()) };
        let node = node.clone();
        tokio::spawn(async move {
            sleep(RESET_PAUSE).await;
            node.shut_down(then);
        });
        outcome.context("the state is destroyed, but a data disk is not")?;
        let what = if disks { "The state and the data disks are" } else { "The state is" };
        Ok(format!(
            "{what} destroyed. The node is {}.",
            if then == Power::Off { "powering off" } else { "rebooting" }
        ))
    }
}

/// For the installer: why the state volume that this machine would make needs someone's leave, if it does.
pub async fn weakness(secure_boot: bool) -> Option<&'static str> {
    rules::weakness(seal::has_tpm().await, secure_boot).filter(|_| !crate::machine::is_virtual())
}

/// For the installer: tries what the first boot will do to make its state volume, and says how that went.
pub async fn try_sealing(node: &Arc<Node>) -> Result<String> {
    let storage = Storage::get(node).await;
    storage.request_turn(&storage.state).await?.try_sealing().await
}

/// Starts on the modules that opening state will wait for, so that they load while the TPM works.
pub fn load_drivers(node: &Node) {
    if matches!(node.origin, Origin::Disk { .. }) {
        // Whoever needs one asks again, and reports a failure.
        tokio::spawn(async {
            let _ = devices::load_module("ext4").await;
            if seal::is_tpm_listed() {
                let _ = devices::load_module("dm-crypt").await;
            }
        });
    }
}

pub async fn run(node: Arc<Node>) -> Result<()> {
    let start_ms = uptime::ms();
    let storage = Storage::get(&node).await;
    let data = async {
        if !node.is_installing() {
            tokio::select! { () = storage.keep_data(&node) => {}, () = trim::run(&node) => {} }
        }
    };
    tokio::join!(storage.keep_state(&node, start_ms), data);
    Ok(())
}

pub async fn handle(node: &Arc<Node>, request: StorageRequest) -> Result<Value> {
    let storage = Storage::get(node).await;
    let (state, data) = (storage.request_turn(&storage.state), storage.request_turn(&storage.data));
    let done = match request {
        StorageRequest::Disks => return Ok(to_value(data::survey(node).await?)?),
        StorageRequest::RecoveryKey { disk: None } => {
            return Ok(to_value(state.await?.recovery_key().await?)?);
        }
        StorageRequest::RecoveryKey { disk: Some(name) } => {
            return Ok(to_value(data.await?.recovery_key(&name).await?)?);
        }
        StorageRequest::Unlock { disk: None, key } => state.await?.unlock(&key).await?,
        StorageRequest::Unlock { disk: Some(name), key } => data.await?.unlock(&name, &key).await?,
        StorageRequest::Repair { disk } => {
            match disk {
                Some(name) => data.await?.open(&name, Check::Repair).await?,
                None => state.await?.open(Check::Repair).await?,
            }
            "The file system is mended and mounted.".into()
        }
        StorageRequest::Mirror(request) => {
            let (mut state, mut data) = (state.await?, data.await?);
            return mirror::handle(node, &mut state, &mut data, request).await;
        }
        StorageRequest::Reseal(how) => storage.reseal(how).await?,
        StorageRequest::Identity(identity) => state.await?.settle_identity(identity).await?,
        StorageRequest::Reset { disks, then } => storage.reset(node, disks, then).await?,
    };
    Ok(done.into())
}

/// Called last at shutdown, when every process is gone and init has unmounted what it could.
pub async fn close(_node: &Arc<Node>) {
    let Some(storage) = STORAGE.get() else { return };
    storage.ended.store(true, Ordering::Relaxed);
    storage.data.lock().await.close().await;
    storage.state.lock().await.close().await.unwrap_or_else(|error| log::warn!("state volume: {error:#}"));
}

/// The end of what a program said, as one line.
fn last_words(output: &Output) -> String {
    let text = String::from_utf8_lossy(&[&output.stdout[..], b"\n", &output.stderr].concat()).into_owned();
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    ashlar_formats::text::printable(&lines[lines.len().saturating_sub(3)..].join(" ")).into_owned()
}
