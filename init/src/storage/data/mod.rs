//! Keeps the data disks that the config names mounted, and no others.
//!
//! Taking a disk out of the config only unmounts it. Its volume, and its key in the state volume, stay.

mod choose;
mod moving;
mod record;
mod survey;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ashlar_formats::disk::DiskInfo;
use ashlar_formats::service::STATE_FOLDERS;
use ashlar_formats::storage::{DataDisk, DataDiskStatus, Encryption, RecoveryKey, VolumeState, WrappedKey};
use ashlar_formats::text::printable;
use futures_util::future::join_all;
use tokio::time::{Instant, timeout};

use self::choose::{Candidate, Choice, NoDisk, after_growth, choose, has_grown};
use self::record::Record;
pub use self::survey::{covering, survey};
use self::survey::{has_files, list, probe, system_disk};
use super::ext4::{self, Check};
use super::mirror::{self, Mirror, Stopped};
use super::secret::VolumeKey;
use super::volume::{Found, Volume};
use super::{DISK_LIMIT, Locked, MAY_BE_WEAK, partitions, rules, seal};
use crate::node::Node;
use crate::supervisor::ROLE_MANAGER;
use crate::{config, devices, machine, task};

/// How long after the start of a boot a disk that has not appeared is still only slow.
const SLOW_DISKS: Duration = Duration::from_secs(30);
const PROBE_LIMIT: Duration = Duration::from_secs(30);
const STOP_LIMIT: Duration = Duration::from_secs(1800);
const MOVE_LIMIT: Duration = Duration::from_secs(48 * 3600);
/// Where a disk is mounted while files are moved onto it.
const STAGE: &str = "/run/ashlar/moving";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Config,
    Devices,
    Time,
}

struct Entry {
    wanted: DataDisk,
    volume: Option<Volume>,
    encrypted: bool,
    key: Option<VolumeKey>,
    /// Why it is not as the config asks.
    fault: Option<anyhow::Error>,
    /// Its disk went away while it was mounted, and it has not been mounted since.
    is_lost: bool,
    /// Its mount point is being taken from under the services.
    is_taking_over: bool,
}

pub struct DataDisks {
    node: Arc<Node>,
    entries: BTreeMap<String, Entry>,
    started: Instant,
}

/// Whether a new volume is, or is to be, encrypted.
async fn encrypts(node: &Node, wanted: &DataDisk, found: &Found) -> Result<bool> {
    let (state, secure_boot) = {
        let status = node.status.borrow();
        (status.storage.clone(), status.boot.secure_boot)
    };
    let is_accepted =
        matches!(node.config.borrow().storage.encryption, Some(Encryption::Auto | Encryption::Off));
    let is_usual_for_vm = machine::is_virtual() && !(state.in_memory && seal::is_tpm_listed());
    let may_follow =
        (state.encrypted && secure_boot) || is_accepted || is_usual_for_vm || MAY_BE_WEAK.is_set().await;
    rules::data(wanted.encryption, found, state.encrypted, may_follow).map_err(anyhow::Error::msg)
}

/// Mounts the volume out of the way, and moves the files of its mount point onto it.
async fn move_files(volume: &mut Volume, key: Option<&VolumeKey>, check: Check) -> Result<()> {
    let folder = std::mem::replace(&mut volume.folder, STAGE.into());
    let moved = async {
        volume.mount(key, check).await?;
        log::info!("moving the files of {} onto {}", folder.display(), volume.disk);
        let from = folder.clone();
        task::blocking("moving the files", MOVE_LIMIT, move || moving::move_onto(&from, STAGE.as_ref())).await
    };
    let moved = moved.await;
    volume.close().await?;
    if let Ok(Some(aside)) = &moved {
        log::warn!(
            "the disk held files already, so those that were moved are in {}",
            folder.join(aside).display()
        );
    }
    volume.folder = folder;
    moved.map(drop)
}

impl Entry {
    fn is_mounted(&self) -> bool {
        self.volume.as_ref().is_some_and(Volume::is_mounted)
    }

    fn lacks_disk(&self) -> bool {
        self.fault.as_ref().is_some_and(|fault| fault.is::<NoDisk>() || fault.is::<Stopped>())
    }

    /// Whether it can serve `wanted` without being unmounted.
    fn serves(&self, wanted: &DataDisk) -> bool {
        self.wanted.mount_point() == wanted.mount_point()
            && self.wanted.encryption.unwrap_or(Encryption::Auto)
                == wanted.encryption.unwrap_or(Encryption::Auto)
            && (self.wanted.selector == wanted.selector
                || self
                    .volume
                    .as_ref()
                    .is_none_or(|volume| volume.mirror.is_some() || wanted.selector.matches(&volume.disk)))
    }

    async fn close(&mut self) -> Result<()> {
        match &mut self.volume {
            Some(volume) => volume.release().await,
            None => Ok(()),
        }
    }

    async fn mount(&mut self, node: &Node, record: Option<Record>, check: Check, moves: bool) -> Result<()> {
        let (name, owner) = (&self.wanted.name, &node.image.trust.recovery);
        let volume = self.volume.as_mut().context("it has no disk")?;
        let state = node.status.borrow().storage.clone();
        let found = volume.examine().await?;
        self.encrypted = matches!(found, Found::Encrypted(_));
        self.encrypted = encrypts(node, &self.wanted, &found).await?;
        match &found {
            Found::New => self.key = self.encrypted.then(VolumeKey::generate).transpose()?,
            Found::Plain => self.key = None,
            Found::Encrypted(header) => {
                let digest = header.key_digest()?;
                let known = [self.key.take(), record.as_ref().and_then(Record::key)];
                self.key = known.into_iter().flatten().find(|key| key.fits(&digest));
                let cure = format!("`ashlar node unlock --disk {name}` opens it");
                ensure!(
                    self.key.is_some(),
                    Locked(format!("the state volume does not hold its key; {cure}"))
                );
            }
        }
        // Before the volume is made, so that it never exists without its key. A plain state volume gets no key.
        let kept_key = self.key.as_ref().filter(|_| state.encrypted || state.in_memory);
        let last_mount = record.as_ref().map_or(Some(PathBuf::new()), |record| record.mount.clone());
        let mut current =
            Record::new(self.wanted.selector.clone(), volume.partition.guid, kept_key, last_mount);
        if record.as_ref() != Some(&current) {
            current.save(name).await?;
        }
        match (&found, &self.key) {
            (Found::New, key) => {
                log::info!("making the volume {name} on {}", volume.disk);
                volume.format(key.as_ref(), None, owner).await?;
            }
            (Found::Encrypted(header), Some(key)) => (volume.copy_for_owner(header, key, owner).await)
                .unwrap_or_else(|error| log::warn!("cannot store the recovery key of {name}: {error:#}")),
            _ => {}
        }
        if moves {
            move_files(volume, self.key.as_ref(), check).await?;
        }
        volume.mount(self.key.as_ref(), check).await?;
        self.is_lost = false;
        if current.mount.replace(volume.folder.clone()) != current.mount {
            current.save(name).await.unwrap_or_else(|error| log::warn!("{error:#}"));
        }
        Ok(())
    }

    /// Lets go of a disk that has gone. That succeeds once no process has a file on it.
    async fn release_if_lost(&mut self) {
        let Some(volume) = self.volume.as_mut().filter(|volume| !volume.is_present()) else { return };
        self.is_lost |= volume.is_mounted();
        self.fault = Some(NoDisk::lost(&volume.disk).into());
        if volume.release().await.is_ok() {
            self.volume = None;
        }
    }
}

impl DataDisks {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, entries: BTreeMap::new(), started: Instant::now() }
    }

    fn entry(&mut self, name: &str) -> Result<&mut Entry> {
        let unknown = || {
            format!("the node has no data disk \"{:.40}\"; `ashlar node status` lists them", printable(name))
        };
        self.entries.get_mut(name).with_context(unknown)
    }

    /// The disks that `wanted` could have.
    async fn candidates(&self, wanted: &DataDisk, record: Option<&Record>) -> Result<Vec<Candidate>> {
        let is_taken = |disk: &DiskInfo| {
            self.entries.values().filter(|other| other.wanted.name != wanted.name).any(|other| {
                let named = other.wanted.selector.is_unique() && other.wanted.selector.matches(disk);
                (named && !wanted.selector.is_unique())
                    || other
                        .volume
                        .as_ref()
                        .is_some_and(|volume| volume.mirror.is_none() && disk.has_path(&volume.disk.name))
            })
        };
        let mut disks = list().await?;
        disks.retain(|disk| {
            let is_free = system_disk(&self.node).is_none_or(|name| !disk.has_path(&name)) && !is_taken(disk);
            is_free && !disk.optical && disk.size > 0 && after_growth(&wanted.selector).matches(disk)
        });
        let last = record.map(|record| (&record.selector, record.volume));
        let mut candidates = join_all(disks.into_iter().map(probe)).await;
        candidates.retain(|found| wanted.selector.matches(&found.disk) || has_grown(wanted, last, found));
        Ok(candidates)
    }

    async fn locate(&self, wanted: &DataDisk, record: Option<&Record>) -> Result<Volume> {
        let used_before =
            record.filter(|record| record.selector == wanted.selector).map(|record| record.volume);
        let mut candidates = self.candidates(wanted, record).await?;
        if !wanted.selector.is_unique()
            && matches!(choose(wanted, used_before, &candidates), Ok(Choice::Format(_)))
        {
            // A slower disk may hold the volume already.
            devices::settled(Duration::from_secs(2), SLOW_DISKS).await;
            candidates = self.candidates(wanted, record).await?;
        }
        let (mapper_name, folder) = (format!("ashlar-data-{}", wanted.name), wanted.mount_point());
        let choice = choose(wanted, used_before, &candidates);
        let is_on_one_disk = matches!(choice, Ok(Choice::Open(disk)) if !mirror::is_half(disk).await?);
        if !is_on_one_disk
            && let Some(mirror) = mirror::open_data(&self.node, wanted, record.map(|it| it.volume)).await?
        {
            return Ok(Volume::mirrored(mirror, mapper_name, folder));
        }
        let (disk, claim) = match choice? {
            Choice::Open(disk) => (disk.clone(), None),
            Choice::Format(disk) => {
                // No disk is claimed for a volume that could not be made.
                encrypts(&self.node, wanted, &Found::New).await?;
                (disk.clone(), Some(wanted.name.clone()))
            }
        };
        task::blocking("laying out a disk", DISK_LIMIT, move || {
            let partition = partitions::data(&disk, claim.as_deref())?;
            Ok(Volume::new(disk, partition, mapper_name, folder))
        })
        .await
    }

    async fn try_open(&mut self, name: &str, check: Check) -> Result<()> {
        let (node, record) = (self.node.clone(), Record::load(name).await?);
        let wanted = self.entry(name)?.wanted.clone();
        let folder = wanted.mount_point();
        let is_new_here =
            record.as_ref().is_none_or(|record| record.mount.as_ref().is_some_and(|last| *last != folder));
        let (may_move, mut covers_files) = (config::moves_files(), has_files(&folder).await?);
        if covers_files && may_move && node.status.borrow().config.on_trial {
            // If the config were undone, the files would be on a disk that is not mounted.
            return Ok(());
        }
        let hides = || {
            format!(
                "it would hide the files in {}; `ashlar node apply --move-files` moves them onto it",
                folder.display()
            )
        };
        ensure!(!covers_files || may_move || !is_new_here, hides());
        if self.entry(name)?.volume.is_none() {
            self.entry(name)?.volume = Some(self.locate(&wanted, record.as_ref()).await?);
        }

        // A service that has started in the folder would go on writing beneath the disk.
        let is_home = node.status.borrow().services.iter().any(|(service, status)| {
            status.state.is_running() && Path::new(STATE_FOLDERS).join(service).starts_with(&folder)
        });
        if is_home || (covers_files && may_move) {
            self.entry(name)?.is_taking_over = true;
            self.report().await;
            let stopped = node.until(|status| {
                status.services.iter().all(|(name, it)| name == ROLE_MANAGER || !it.state.is_running())
            });
            timeout(STOP_LIMIT, stopped).await.context("the services do not stop")?;
            covers_files = has_files(&folder).await?;
            ensure!(!covers_files || may_move || !is_new_here, hides());
        }
        if covers_files && !may_move {
            log::warn!(
                "the disk {name} hides files that were written to {} while it was absent",
                folder.display()
            );
        }
        self.entry(name)?.mount(&node, record, check, covers_files && may_move).await
    }

    /// Goes as far as it can towards mounting one disk, and reports the outcome.
    pub async fn open(&mut self, name: &str, check: Check) -> Result<()> {
        ensure!(!self.entry(name)?.is_mounted(), "the disk is already mounted");
        let fault = self.try_open(name, check).await.err();
        let outcome = fault.as_ref().map(|fault| format!("{fault:#}"));
        let entry = self.entry(name)?;
        (entry.fault, entry.is_taking_over) = (fault, false);
        self.report().await;
        outcome.map_or(Ok(()), |fault| bail!(fault))
    }

    pub async fn reconcile(&mut self, change: Change) {
        let wanted = self.node.config.borrow().disks.clone();
        if wanted.is_empty() && self.entries.is_empty() {
            return;
        }
        let mut was_released = false;
        for (name, mut entry) in std::mem::take(&mut self.entries) {
            match wanted.iter().find(|wanted| wanted.name == name && entry.serves(wanted)) {
                Some(wanted) => {
                    entry.wanted = wanted.clone();
                    entry.fault.take_if(|_| entry.volume.as_ref().is_some_and(Volume::is_mounted));
                    let had_volume = entry.volume.is_some();
                    entry.release_if_lost().await;
                    if had_volume && entry.volume.is_none() {
                        was_released = true;
                        mirror::lost(&self.node, &name);
                    }
                    if let Some(volume) = &mut entry.volume {
                        volume.drop_old_recovery_copies(&self.node).await;
                    }
                }
                None => match entry.close().await {
                    Ok(()) => {
                        mirror::forget(&self.node, &name);
                        continue;
                    }
                    Err(error) => {
                        entry.fault = Some(error.context("it is still in use as it was configured before"))
                    }
                },
            }
            self.entries.insert(name, entry);
        }
        for wanted in &wanted {
            let new = || Entry {
                wanted: wanted.clone(),
                volume: None,
                encrypted: false,
                key: None,
                fault: None,
                is_lost: false,
                is_taking_over: false,
            };
            self.entries.entry(wanted.name.clone()).or_insert_with(new);
        }
        self.report().await;
        for wanted in &wanted {
            let Some(entry) = self.entries.get(&wanted.name).filter(|entry| entry.wanted == *wanted) else {
                continue;
            };
            // Any other fault is tried again only on a new config, since trying can itself stir the devices.
            let is_due = entry.fault.is_none()
                || change == Change::Config
                || ((change == Change::Devices || was_released)
                    && entry.lacks_disk()
                    && entry.volume.is_none());
            let folder = wanted.mount_point();
            let is_covered = self.entries.values().filter(|other| other.is_mounted()).any(|other| {
                let theirs = other.wanted.mount_point();
                theirs.starts_with(&folder) || folder.starts_with(&theirs)
            });
            if is_due && !is_covered {
                // The outcome is in the status.
                let _ = self.open(&wanted.name, Check::IfUnclean).await;
            }
        }
    }

    pub async fn unlock(&mut self, name: &str, recovery: &RecoveryKey) -> Result<String> {
        let entry = self.entry(name)?;
        ensure!(!entry.is_mounted(), "the disk is already mounted");
        entry.key =
            Some(entry.volume.as_ref().context("its disk has not been found")?.recover_key(recovery).await?);
        self.open(name, Check::IfUnclean).await?;
        Ok(match self.node.status.borrow().storage.encrypted {
            true => format!("The disk {name} is mounted, and the state volume keeps its key."),
            false => format!(
                "The disk {name} is mounted until the next boot: there is no encrypted state to keep its key."
            ),
        })
    }

    /// For a change to its mirror.
    pub fn volume_and_key(&mut self, name: &str) -> Result<(&mut Volume, Option<&VolumeKey>)> {
        let entry = self.entry(name)?;
        Ok((entry.volume.as_mut().context("its disk has not been found")?, entry.key.as_ref()))
    }

    /// None unless it runs.
    pub fn mirror(&mut self, name: &str) -> Result<Option<Arc<Mirror>>> {
        Ok(self.entry(name)?.volume.as_ref().and_then(|volume| volume.mirror.clone()))
    }

    pub async fn recovery_key(&mut self, name: &str) -> Result<WrappedKey> {
        let node = self.node.clone();
        let entry = self.entry(name)?;
        let volume = entry.volume.as_ref().context("its disk has not been found")?;
        volume.recovery_key(entry.key.as_ref(), &node.image.trust.recovery).await
    }

    pub fn check_erasable(&self) -> Result<()> {
        for wanted in &self.node.config.borrow().disks {
            ensure!(
                self.entries.get(&wanted.name).is_some_and(|entry| entry.volume.is_some()),
                "the disk {} has not been found, so nothing was erased; reset without --disks first, or take it \
                 out of the config",
                wanted.name
            );
        }
        Ok(())
    }

    /// Dooms every data disk of the config.
    pub async fn erase(&mut self) -> Result<()> {
        let config = self.node.config.borrow().clone();
        for wanted in &config.disks {
            if let Some(volume) = &mut self.entry(&wanted.name)?.volume {
                volume.erase().await?;
            }
        }
        Ok(())
    }

    pub async fn close(&mut self) {
        for (name, entry) in &mut self.entries {
            entry.close().await.unwrap_or_else(|error| log::warn!("disk {name}: {error:#}"));
        }
    }

    async fn status(&self, entry: &Entry) -> DataDiskStatus {
        let mount = entry.wanted.mount_point();
        let mut cause = entry.fault.as_ref().map(|fault| printable(&format!("{fault:#}")).into_owned());
        let mut usage = None;
        let state = match (&entry.volume, &entry.fault) {
            _ if entry.is_lost && entry.lacks_disk() => VolumeState::Failed,
            (Some(volume), _) if volume.is_mounted() => {
                let folder = mount.clone();
                usage =
                    task::blocking("measuring a disk", PROBE_LIMIT, move || ext4::usage(&folder)).await.ok();
                let damaged = ext4::has_errors(&volume.inner_device());
                cause =
                    cause.or(damaged.then(|| "its file system is damaged; reboot to have it checked".into()));
                VolumeState::Mounted
            }
            (_, None) => VolumeState::Opening,
            _ if entry.lacks_disk() && self.started.elapsed() < SLOW_DISKS => VolumeState::Opening,
            (_, Some(fault)) if fault.is::<Locked>() => VolumeState::Locked,
            (_, Some(_)) => VolumeState::Failed,
        };
        let device = entry.volume.as_ref().map(|volume| volume.disk.name.clone());
        let stops_services = entry.is_taking_over || (entry.is_lost && !entry.wanted.optional);
        DataDiskStatus { state, encrypted: entry.encrypted, device, mount, cause, usage, stops_services }
    }

    async fn report(&self) {
        let before = self.node.status.borrow().storage.disks.clone();
        let part = |name: &str| format!("disk {name}");
        let mut disks = BTreeMap::new();
        for (name, entry) in &self.entries {
            let status = self.status(entry).await;
            let failed =
                matches!(status.state, VolumeState::Locked | VolumeState::Failed) && !entry.wanted.optional;
            match &status.cause {
                Some(cause) if failed => self.node.fail(&part(name), &format!("disk {name}: {cause}")),
                Some(cause) if before.get(name).is_none_or(|old| old.cause != status.cause) => {
                    self.node.recover(&part(name));
                    log::warn!("disk {name}: {cause}");
                }
                _ => self.node.recover(&part(name)),
            }
            disks.insert(name.clone(), status);
        }
        before
            .keys()
            .filter(|name| !disks.contains_key(*name))
            .for_each(|gone| self.node.recover(&part(gone)));
        self.node.update(|status| status.storage.disks = disks);
    }
}
