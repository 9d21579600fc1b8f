//! Keeps the data disks that the config names mounted, and no others.
//!
//! Taking a disk out of the config only unmounts it. Its volume, and its key in the state volume, stay.

mod choose;
mod record;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ashlar_formats::disk::{self, Contents, DiskInfo, Table};
use ashlar_formats::storage::{DataDisk, DataDiskStatus, DiskReport, RecoveryKey, VolumeState, WrappedKey};
use ashlar_formats::text::printable;
use futures_util::future::join_all;
use tokio::time::Instant;

use self::choose::{Candidate, Choice, NoDisk, choose};
use self::record::Record;
use super::ext4::{self, Check};
use super::secret::VolumeKey;
use super::volume::{Found, Volume};
use super::{DISK_LIMIT, Locked, partitions, rules};
use crate::node::{Node, Origin};
use crate::{devices, duty};

/// How long after the start of a boot a disk that has not appeared is still only slow.
const SLOW_DISKS: Duration = Duration::from_secs(30);
const PROBE_LIMIT: Duration = Duration::from_secs(30);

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
}

pub struct DataDisks {
    node: Arc<Node>,
    entries: BTreeMap<String, Entry>,
    started: Instant,
}

async fn list() -> Result<Vec<DiskInfo>> {
    duty::blocking("listing the disks", PROBE_LIMIT, || Ok(disk::list(Path::new("/sys")))).await
}

async fn probe(disk: DiskInfo) -> Candidate {
    let (device, sector_size, has_medium) = (disk.device(), disk.sector_size, disk.size > 0);
    let read = duty::blocking("reading a disk", PROBE_LIMIT, move || {
        ensure!(has_medium, "no medium");
        let mut device = File::open(device)?;
        let contents = Contents::probe(&mut device, sector_size)?;
        let table = Table::read(&mut device, sector_size).ok().filter(|_| contents == Contents::AshlarData);
        Ok((
            Some(contents),
            table.and_then(|table| table.data_volume().map(|part| (part.name.clone(), part.guid))),
        ))
    });
    let (contents, volume) = read.await.unwrap_or_default();
    Candidate { disk, contents, volume }
}

fn system_disk(node: &Node) -> Option<&str> {
    match &node.origin {
        Origin::Disk { disk, .. } | Origin::Medium { disk } => Some(disk),
        Origin::Network(_) => None,
    }
}

/// Every disk of the machine, with what it holds.
pub async fn survey(node: &Node) -> Result<Vec<DiskReport>> {
    let probed = join_all(list().await?.into_iter().map(probe)).await;
    let status = node.status.borrow();
    let report = |Candidate { disk, contents, .. }| {
        let data = status.storage.disks.iter().find(|(_, data)| data.device.as_ref() == Some(&disk.name));
        let system = (system_disk(node) == Some(&disk.name)).then(|| "system".into());
        DiskReport { used_as: system.or(data.map(|(name, _)| name.clone())), disk, contents }
    };
    Ok(probed.into_iter().map(report).collect())
}

impl Entry {
    fn is_mounted(&self) -> bool {
        self.volume.as_ref().is_some_and(Volume::is_mounted)
    }

    fn lacks_disk(&self) -> bool {
        self.fault.as_ref().is_some_and(|fault| fault.is::<NoDisk>())
    }

    /// Whether it can serve `wanted` without being unmounted.
    fn serves(&self, wanted: &DataDisk) -> bool {
        self.wanted.mount_point() == wanted.mount_point()
            && self.wanted.encryption == wanted.encryption
            && self.volume.as_ref().is_none_or(|volume| wanted.selector.matches(&volume.disk))
    }

    async fn close(&mut self) -> Result<()> {
        match &mut self.volume {
            Some(volume) => volume.close().await,
            None => Ok(()),
        }
    }

    async fn mount(&mut self, node: &Node, record: Option<Record>, check: Check) -> Result<()> {
        let (name, owner) = (&self.wanted.name, &node.image.trust.recovery);
        let volume = self.volume.as_mut().context("it has no disk")?;
        let state = node.status.borrow().storage.clone();
        let found = volume.examine().await?;
        self.encrypted = matches!(found, Found::Encrypted(_));
        self.encrypted =
            rules::data(self.wanted.encryption, &found, state.encrypted).map_err(anyhow::Error::msg)?;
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
        let current = Record::new(self.wanted.selector.clone(), volume.partition.guid, kept_key);
        if record.as_ref() != Some(&current) {
            current.save(name).await?;
        }
        match (&found, &self.key) {
            (Found::New, key) => {
                log::info!("making the volume {name} on {}", volume.disk);
                volume.format(key.as_ref(), None, owner).await?;
            }
            (Found::Encrypted(header), Some(key)) => (volume.follow_owner(header, key, owner).await)
                .unwrap_or_else(|error| log::warn!("cannot store the recovery key of {name}: {error:#}")),
            _ => {}
        }
        volume.mount(self.key.as_ref(), check).await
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
    async fn candidates(&self, wanted: &DataDisk) -> Result<Vec<Candidate>> {
        let is_taken = |disk: &DiskInfo| {
            self.entries.values().filter(|other| other.wanted.name != wanted.name).any(|other| {
                let named = other.wanted.selector.is_unique() && other.wanted.selector.matches(disk);
                (named && !wanted.selector.is_unique())
                    || other.volume.as_ref().is_some_and(|volume| volume.disk.name == disk.name)
            })
        };
        let mut disks = list().await?;
        disks.retain(|disk| {
            let is_free = system_disk(&self.node) != Some(&disk.name) && !is_taken(disk);
            is_free && !disk.optical && disk.size > 0 && wanted.selector.matches(disk)
        });
        Ok(join_all(disks.into_iter().map(probe)).await)
    }

    async fn locate(&self, wanted: &DataDisk, record: Option<&Record>) -> Result<Volume> {
        let used_before =
            record.filter(|record| record.selector == wanted.selector).map(|record| record.volume);
        let mut candidates = self.candidates(wanted).await?;
        if !wanted.selector.is_unique()
            && matches!(choose(wanted, used_before, &candidates)?, Choice::Format(_))
        {
            // A slower disk may hold the volume already.
            devices::settled(Duration::from_secs(2), SLOW_DISKS).await;
            candidates = self.candidates(wanted).await?;
        }
        let (disk, claim) = match choose(wanted, used_before, &candidates)? {
            Choice::Open(disk) => (disk.clone(), None),
            Choice::Format(disk) => (disk.clone(), Some(wanted.name.clone())),
        };
        let (mapper_name, folder) = (format!("ashlar-data-{}", wanted.name), wanted.mount_point());
        duty::blocking("laying out a disk", DISK_LIMIT, move || {
            let partition = partitions::data(&disk, claim.as_deref())?;
            Ok(Volume::new(disk, partition, mapper_name, folder))
        })
        .await
    }

    async fn try_open(&mut self, name: &str, check: Check) -> Result<()> {
        let (node, record) = (self.node.clone(), Record::load(name).await?);
        let entry = self.entry(name)?;
        if entry.volume.is_none() {
            let wanted = entry.wanted.clone();
            let state_encrypted = node.status.borrow().storage.encrypted;
            // No disk is claimed for a volume that could not be made.
            if record.is_none() {
                rules::data(wanted.encryption, &Found::New, state_encrypted).map_err(anyhow::Error::msg)?;
            }
            self.entry(name)?.volume = Some(self.locate(&wanted, record.as_ref()).await?);
        }
        self.entry(name)?.mount(&node, record, check).await
    }

    /// Goes as far as it can towards mounting one disk, and reports the outcome.
    pub async fn open(&mut self, name: &str, check: Check) -> Result<()> {
        ensure!(!self.entry(name)?.is_mounted(), "the disk is already mounted");
        let fault = self.try_open(name, check).await.err();
        let outcome = fault.as_ref().map(|fault| format!("{fault:#}"));
        self.entry(name)?.fault = fault;
        self.report().await;
        outcome.map_or(Ok(()), |fault| bail!(fault))
    }

    pub async fn reconcile(&mut self, change: Change) {
        let wanted = self.node.config.borrow().disks.clone();
        if wanted.is_empty() && self.entries.is_empty() {
            return;
        }
        for (name, mut entry) in std::mem::take(&mut self.entries) {
            match wanted.iter().find(|wanted| wanted.name == name && entry.serves(wanted)) {
                Some(wanted) => {
                    entry.wanted = wanted.clone();
                    entry.fault.take_if(|_| entry.volume.as_ref().is_some_and(Volume::is_mounted));
                }
                None => match entry.close().await {
                    Ok(()) => continue,
                    Err(error) => {
                        entry.fault = Some(error.context("it is still in use as it was configured before"))
                    }
                },
            }
            self.entries.insert(name, entry);
        }
        for wanted in &wanted {
            let new =
                || Entry { wanted: wanted.clone(), volume: None, encrypted: false, key: None, fault: None };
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
                || (change == Change::Devices && entry.lacks_disk());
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
            (Some(volume), _) if volume.is_mounted() => {
                let folder = mount.clone();
                usage =
                    duty::blocking("measuring a disk", PROBE_LIMIT, move || ext4::usage(&folder)).await.ok();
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
        DataDiskStatus { state, encrypted: entry.encrypted, device, mount, cause, usage }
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
