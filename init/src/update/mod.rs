//! Init's half of an update: what boots next, and whether a version on trial is kept.
//!
//! The role manager fetches and checks the new version. The verdict is init's, so that the node goes back even if
//! the new role manager never runs.

mod entries;
mod health;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ashlar_disk::fat::editor::Device;
use ashlar_disk::{ESP_NUMBER, SLOT_A_NUMBER, SLOT_B_NUMBER, partition_device};
use ashlar_formats::control::{LogQuery, Power};
use ashlar_formats::release::{ESP_FALLBACK_LOADER, ESP_LOADER};
use ashlar_formats::shim::{Measurements, ROOT_MOK_MANAGER, ROOT_SHIM, SECOND_STAGE};
use ashlar_formats::status::Slot;
use ashlar_formats::storage::VolumeState;
use ashlar_formats::update::{Contact, Outcome, Places, Rollback, Terms, UpdateRequest, UpdateStatus};
use rustix::fs::{Advice, fadvise};
use serde_json::{Value, to_value};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

pub use self::entries::Entry;
use self::entries::{Attempt, Entries};
use self::health::{Baseline, Now};
use crate::node::{Node, Origin};
use crate::storage::mirror;
use crate::supervisor::Supervisor;
use crate::{console, efi, files, journal, storage, task};

/// The attempt's number on its first line. It is in /var because services' output may be secret.
const FAILED_LOG: &str = "/var/lib/ashlar/failed-update";
const LOG_LINES: u32 = 40;
const DISK_TIME: Duration = Duration::from_secs(300);
/// A version must be healthy this long without a break.
const STEADY: Duration = Duration::from_secs(10);
const MAX_CONTACTS: usize = 1024;

static CONTACTS: Mutex<Vec<Contact>> = Mutex::new(Vec::new());

/// The ESP's shim is newer than the one that this boot went through.
static HAS_NEW_SHIM: AtomicBool = AtomicBool::new(false);

/// After a sync, reads come from the disk and not from the cache.
pub struct Esp(pub File);

impl FileExt for Esp {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.0.read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        self.0.write_at(bytes, offset)
    }
}

impl Device for Esp {
    fn sync(&self) -> io::Result<()> {
        self.0.sync_data().and_then(|()| Ok(fadvise(&self.0, 0, None, Advice::DontNeed)?))
    }
}

/// The UKI that the boot loader started, if one did.
pub fn selected_entry() -> Option<Entry> {
    Entry::parse(&efi::read_text(efi::LOADER, "LoaderEntrySelected").ok()??)
}

/// The disk, the running slot and the idle one, and the number of the UKI that was booted.
fn booted(node: &Node) -> Result<(String, [u32; 2], u64)> {
    let Origin::Disk { disk, slot } = &node.origin else {
        bail!("this node runs without a disk; serve the new version, and reboot it");
    };
    let entry =
        selected_entry().context("this boot did not go through the boot loader; boot the disk itself")?;
    Ok((
        mirror::leading_disk(disk),
        if *slot == Slot::A { [SLOT_A_NUMBER, SLOT_B_NUMBER] } else { [SLOT_B_NUMBER, SLOT_A_NUMBER] },
        entry.number,
    ))
}

/// Runs `work` alone on the ESP, copies the change to a mirror's other disk, and shows in the status how things stand.
async fn with_entries<T: Send + 'static>(
    node: &Node,
    work: impl FnOnce(&mut Entries<Esp>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (disk, _, number) = booted(node)?;
    let version = node.image.version.clone();
    let change = move |disk: &str| {
        let esp = Esp(files::open_alone(&partition_device(disk, ESP_NUMBER)).context("cannot open the ESP")?);
        let result = work(&mut Entries::open(&esp, (number, &version))?);
        Ok((result, Entries::open(&esp, (number, &version))?.status().ok()))
    };
    let (result, shown) =
        task::blocking("changing the ESP", DISK_TIME, move || mirror::change_boot_files(&disk, change))
            .await?;
    if let Some(mut shown) = shown {
        node.update(|status| {
            let number = |status: &UpdateStatus| status.last.as_ref().map(|last| last.number);
            if number(&shown) == number(&status.update) {
                shown.last = status.update.last.take();
            }
            status.update = UpdateStatus {
                in_cluster: status.update.in_cluster,
                channel: status.update.channel.take(),
                ..shown
            };
        });
    }
    result
}

/// The seal comes first, so that the volume opens wherever the power is cut.
async fn replace_shim(node: &Arc<Node>, measurements: &Measurements, can_return: bool) -> Result<()> {
    with_entries(node, |entries| entries.check_takes_shim(&std::fs::read(ROOT_SHIM)?)).await?;
    storage::expect_shim(node, measurements).await.context("cannot reseal the state volume for it")?;
    let replace = move |entries: &mut Entries<Esp>| {
        HAS_NEW_SHIM.store(true, Ordering::Relaxed);
        entries.replace_shim(&std::fs::read(ROOT_SHIM)?, &std::fs::read(ROOT_MOK_MANAGER)?, can_return)
    };
    with_entries(node, replace).await?;
    log::info!("shim is replaced by that of version {}", node.image.version);
    Ok(())
}

/// Keeps a new shim if the state volume opens under it, and otherwise reboots through the old one.
async fn judge_shim(node: &Node) -> Result<()> {
    let loader =
        efi::read_text(efi::LOADER, "LoaderImageIdentifier")?.unwrap_or_default().to_ascii_lowercase();
    if !loader.ends_with(SECOND_STAGE) {
        return Ok(());
    }
    let booted = if loader.contains("ashlar") { ESP_LOADER } else { ESP_FALLBACK_LOADER };
    node.until(|status| matches!(status.storage.state, VolumeState::Mounted | VolumeState::Locked)).await;
    let is_locked = node.status.borrow().storage.state == VolumeState::Locked;
    let judge = move |entries: &mut Entries<Esp>| {
        Ok(!HAS_NEW_SHIM.load(Ordering::Relaxed) && entries.judge_shim(booted, is_locked)?)
    };
    if with_entries(node, judge).await? {
        console::say("ashlar: the state volume is locked under a new shim; rebooting through the old one");
        node.shut_down(Power::Reboot);
    }
    Ok(())
}

pub async fn handle(node: &Arc<Node>, request: UpdateRequest) -> Result<Value> {
    let baseline = |terms: &Terms| Baseline::of(&node.status.borrow(), &node.image.trust.owner, terms);
    Ok(match request {
        UpdateRequest::InCluster(is) => to_value(node.update(|status| status.update.in_cluster = is))?,
        UpdateRequest::Checked(check) => to_value(node.update(|status| status.update.channel = check))?,
        UpdateRequest::Reached(contact) => {
            let mut contacts = task::lock(&CONTACTS);
            if !contacts.contains(&contact) && contacts.len() < MAX_CONTACTS {
                contacts.push(contact);
            }
            Value::Null
        }
        UpdateRequest::ReplaceShim { measurements, can_return } => {
            to_value(replace_shim(node, &measurements, can_return).await?)?
        }
        UpdateRequest::Unstage => to_value(with_entries(node, |entries| entries.unstage()).await?)?,
        UpdateRequest::Look => {
            // What is written now could be overwritten from the other disk.
            mirror::system()?;
            let (disk, slots, _) = booted(node)?;
            let ([running_slot, idle_slot], esp) =
                (slots.map(|it| partition_device(&disk, it)), partition_device(&disk, ESP_NUMBER));
            let look = |entries: &mut Entries<Esp>| {
                entries.check_settled().and_then(|()| Ok((entries.own()?, entries.previous()?)))
            };
            let (own, previous) = with_entries(node, look).await?;
            let (running_uki, previous_uki) = (own.path, previous.map(|entry| entry.path));
            to_value(Places {
                esp,
                running_slot,
                running_root: node.args.root,
                running_uki,
                previous_uki,
                idle_slot,
            })?
        }
        UpdateRequest::Clear => to_value(with_entries(node, |entries| entries.clear()).await?)?,
        UpdateRequest::Activate { header, terms } => {
            let (health_timeout, baseline) = (terms.health_timeout, baseline(&terms));
            let (disk, [_, idle], _) = booted(node)?;
            let (slot, version) = (partition_device(&disk, idle), header.version.clone());
            let activate = move |entries: &mut Entries<Esp>| {
                entries.activate(&File::open(slot)?, &header, health_timeout, baseline)
            };
            let number = with_entries(node, activate).await?;
            log::info!("version {version} will be tried at the next boot");
            number.into()
        }
        UpdateRequest::RollBack(terms) => {
            let (health_timeout, baseline) = (terms.health_timeout, baseline(&terms));
            let (running, has_mirror) =
                (node.image.version.clone(), node.status.borrow().storage.has_mirror());
            let go_back = move |entries: &mut Entries<Esp>| {
                let UpdateStatus { staged, number, previous, .. } = entries.status()?;
                if entries.give_up("the operator asked to go back")? {
                    Ok(Rollback { version: previous.unwrap_or_default(), number })
                } else if staged.is_some() {
                    entries.clear().map(|()| Rollback { version: running, number: None })
                } else {
                    if has_mirror {
                        entries.check_previous_knows_mirrors()?;
                    }
                    let (number, version) = entries.try_previous(health_timeout, baseline)?;
                    Ok(Rollback { version, number: Some(number) })
                }
            };
            to_value(with_entries(node, go_back).await?)?
        }
    })
}

async fn save_log(number: u64) -> Result<()> {
    let (sender, mut records) = mpsc::channel(LOG_LINES as usize);
    timeout(STEADY, journal::read(LogQuery { lines: Some(LOG_LINES), ..LogQuery::default() }, sender))
        .await??;
    let mut text = format!("{number}\n");
    while let Some(record) = records.recv().await {
        text += &format!("[{}] {}\n", record.source, record.text);
    }
    task::blocking("saving the log", STEADY, move || {
        files::replace(FAILED_LOG.as_ref(), text.as_bytes(), 0o600)
    })
    .await
}

/// What the failed attempt saved. One that crashed saved nothing, but may have left a log like any boot.
async fn failed_log(number: u64, just_failed: bool, version: &str) -> Result<Vec<String>> {
    let read = || {
        task::blocking("reading the log", STEADY, || {
            Ok(std::fs::read_to_string(FAILED_LOG).unwrap_or_default())
        })
    };
    if let Some(saved) = read().await?.strip_prefix(&format!("{number}\n")) {
        return Ok(saved.lines().map(Into::into).collect());
    }
    let (sender, mut records) = mpsc::channel::<Arc<ashlar_formats::control::LogRecord>>(64);
    let (mut lines, mut is_its_own) = (std::collections::VecDeque::new(), false);
    let collect = async {
        while let Some(record) = records.recv().await {
            is_its_own |= record.source == journal::INIT && record.text.starts_with(&on_trial(version));
            lines.push_back(format!("[{}] {}", record.source, record.text));
            lines.drain(..lines.len().saturating_sub(LOG_LINES as usize));
        }
    };
    let _ = tokio::join!(journal::read(LogQuery { boots_ago: 1, ..LogQuery::default() }, sender), collect);
    let lines = if is_its_own && just_failed { lines.into() } else { Vec::new() };
    let text = format!("{number}\n{}", lines.join("\n"));
    task::blocking("saving the log", STEADY, move || {
        files::replace(FAILED_LOG.as_ref(), text.as_bytes(), 0o600)
    })
    .await?;
    Ok(lines)
}

fn on_trial(version: &str) -> String {
    format!("version {version} is on trial")
}

async fn judge(
    supervisor: &Supervisor,
    Attempt { number, version, health_timeout, baseline, .. }: Attempt,
) -> Result<()> {
    let node = &supervisor.node;
    log::info!("{} for {health_timeout}", on_trial(&version));
    let (deadline, mut well_since) = (Instant::now() + health_timeout.0, None);
    let why = loop {
        let shortfall = baseline.shortfall(&Now {
            status: &node.status.borrow(),
            has_roles: *supervisor.converged.borrow(),
            owners: &node.image.trust.owner,
            contacts: &task::lock(&CONTACTS),
        });
        if node.power.borrow().is_some() {
            return Ok(());
        }
        well_since = well_since.or(Some(Instant::now())).filter(|_| shortfall.is_none());
        let shown = shortfall.clone().unwrap_or_else(|| "it must stay healthy for a moment".into());
        node.update(|status| status.update.on_trial = Some(shown));
        match shortfall {
            Some(why) if Instant::now() > deadline => break Some(format!("after {health_timeout}, {why}")),
            None if well_since.is_some_and(|since| since.elapsed() > STEADY) => break None,
            _ => sleep(Duration::from_millis(250)).await,
        }
    };
    if let Some(why) = why {
        log::error!("version {version} has failed: {why}");
        save_log(number).await.unwrap_or_else(|error| log::warn!("the log is not saved: {error:#}"));
        // If the ESP cannot be written, rebooting still uses up the tries.
        if with_entries(node, move |entries| entries.give_up(&why)).await.unwrap_or(true) {
            node.shut_down(Power::Reboot);
            return Ok(());
        }
        log::warn!("there is no other version to go back to");
    }
    with_entries(node, |entries| entries.keep()).await?;
    console::say(&format!("ashlar: version {version} is kept"));
    Ok(())
}

pub async fn run(supervisor: Arc<Supervisor>) -> Result<()> {
    let node = &supervisor.node;
    let Ok((.., number)) = booted(node) else {
        // Past the loader, a disk may be running any version.
        node.update(|status| status.update.settled = !matches!(node.origin, Origin::Disk { .. }));
        return Ok(());
    };
    if number == 1 {
        // This may be the first boot, which is still changing the disk's table.
        node.until(|status| status.storage.state == VolumeState::Mounted || !status.failures.is_empty())
            .await;
    }
    let look = |entries: &mut Entries<Esp>| {
        let before = entries.status()?.last;
        entries.conclude()?;
        if let Err(error) = entries.mend_loader_conf() {
            log::warn!("cannot fix the boot loader's settings: {error:#}");
        }
        Ok((entries.trial()?, entries.status()?.last != before))
    };
    let (trial, has_concluded) = with_entries(node, look).await?;
    let shim = async { judge_shim(node).await.unwrap_or_else(|error| log::warn!("shim: {error:#}")) };
    if let Some(trial) = trial {
        let (verdict, ()) = tokio::join!(judge(&supervisor, trial), shim);
        return verdict;
    }
    let concluded = node.status.borrow().update.last.clone().filter(|_| has_concluded);
    if let Some(Outcome { version, failure: Some(why), .. }) = concluded {
        console::say(&format!("ashlar: rolled back from version {version}: {why}"));
    }
    // Before the second copy changes, since that may be the one that booted.
    shim.await;
    let Some(last) = node.status.borrow().update.last.clone() else { return Ok(()) };
    if last.failure.is_some() {
        node.state_mounted().await;
        // Until it has taken up this boot's lines, the journal counts boots from the one before.
        journal::flush().await?;
        let log = failed_log(last.number, has_concluded, &last.version).await?;
        node.update(|status| {
            status
                .update
                .last
                .iter_mut()
                .filter(|it| it.number == last.number)
                .for_each(|it| it.log = log.clone())
        });
    }
    node.until(|status| status.ready).await;
    let spread =
        |entries: &mut Entries<Esp>| Ok(!HAS_NEW_SHIM.load(Ordering::Relaxed) && entries.spread_loader()?);
    if !has_concluded && with_entries(node, spread).await? {
        log::info!("the second copy of the boot loader is up to date");
    }
    Ok(())
}
