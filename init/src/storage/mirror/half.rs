//! A disk that holds one half of a mirror: finding it, and writing its table and superblock.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use ashlar_disk::md::{Superblock, Verdict, judge};
use ashlar_disk::{ESP_NUMBER, INITIALISING, Partition, Table, partition_device};
use ashlar_formats::disk::{Contents, DiskInfo};
use futures_util::future::join_all;
use rustix::fs::{Advice, OFlags, fadvise};
use tokio::time::{Instant, timeout};
use uuid::Uuid;

use super::last_run;
use crate::storage::block;
use crate::{devices, task};

/// How long one disk may hold a search up.
const READ_LIMIT: Duration = Duration::from_secs(15);
/// How long a half waits for the other before it runs alone.
const PARTNER_TIME: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Half {
    pub disk: DiskInfo,
    /// The kernel's count of the disks that it has seen. One that is plugged in again may get its old name.
    sequence: Option<String>,
    pub table: Table,
    pub partition: Partition,
    /// None if it is damaged.
    pub superblock: Option<Superblock>,
}

fn sequence(disk: &str) -> Option<String> {
    let folder = Path::new("/sys/block").join(disk);
    fs::read_to_string(folder.join("diskseq")).ok().or_else(|| folder.exists().then(String::new))
}

fn open(disk: &DiskInfo, flags: OFlags) -> Result<File> {
    let file =
        File::options().read(true).write(true).custom_flags(flags.bits().cast_signed()).open(disk.device());
    file.with_context(|| format!("cannot open {disk}"))
}

fn sync(device: &mut File) -> std::io::Result<()> {
    device.sync_data()
}

/// These block.
impl Half {
    /// None if the disk is no mirror's half.
    pub fn read(disk: &DiskInfo) -> Result<Option<Self>> {
        let (sequence, mut device) = (sequence(&disk.name), File::open(disk.device())?);
        // The kernel writes superblocks past the cache.
        fadvise(&device, 0, None, Advice::DontNeed)?;
        let table = match Table::read(&mut device, disk.sector_size) {
            Err(ashlar_disk::Error::Io(error)) => return Err(error.into()),
            Err(_) => return Ok(None),
            Ok(table) => table,
        };
        let Some(partition) = table.half().cloned() else { return Ok(None) };
        let superblock = Superblock::read(&mut device, &partition).ok().flatten();
        Ok(Some(Self { disk: disk.clone(), sequence, table, partition, superblock }))
    }

    /// As it is on the disk now.
    pub fn again(&self) -> Result<Self> {
        let found = Self::read(&self.disk)?.filter(|now| now.partition.guid == self.partition.guid);
        found.filter(|now| now.is(self)).with_context(|| format!("{} has changed", self.disk))
    }

    /// The table that `disk` would have as a mirror's first half. Writes nothing.
    pub fn plan(disk: &DiskInfo, volume: &Partition) -> Result<Table> {
        let mut table = Table::read(&mut File::open(disk.device())?, disk.sector_size)?;
        let is_there = table.partition(volume.number).is_some_and(|it| it.guid == volume.guid);
        ensure!(is_there, "{disk} no longer holds the volume");
        table.make_half(volume.number);
        table.encode(disk.size).with_context(|| {
            format!(
                "{disk} has no room behind the volume for the mirror's 512 KiB of records; reinstall the node"
            )
        })?;
        Ok(table)
    }

    /// Makes a volume, which may be in use, the first half of a mirror. One write of the table does it.
    pub fn convert(disk: &DiskInfo, table: &Table) -> Result<Self> {
        let (mut device, partition) = (open(disk, OFlags::empty())?, table.half().context("it has no half")?);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let array = partition.mirror().unwrap_or_default();
        Superblock::first(array, Uuid::new_v4(), &partition.name, now).write(&mut device, partition, sync)?;
        table.write(&mut device, disk.size, sync)?;
        block::announce(&device, &disk.name, table)?;
        Self::read(disk)?.context("the disk does not give back what was written")
    }

    /// Opens a disk that is to be taken, so that nothing else can use it, and says what it holds.
    pub fn claim(disk: &DiskInfo) -> Result<(File, Contents)> {
        let mut device = open(disk, OFlags::EXCL).context("it is in use")?;
        let is_same = ashlar_disk::describe(Path::new("/sys"), &disk.name).as_ref() == Some(disk);
        ensure!(is_same, "{disk} has changed since it was chosen");
        fadvise(&device, 0, None, Advice::DontNeed)?;
        let contents = ashlar_disk::probe(&mut device, disk.sector_size)?;
        Ok((device, contents))
    }

    /// Gives a claimed disk this half's layout, and marks it as one to be filled. Until that is done it counts as blank.
    pub fn lay_out_spare(&self, disk: &DiskInfo, mut device: File) -> Result<Self> {
        let table = self.table.twin(Uuid::new_v4);
        ashlar_disk::mark_unfinished(&mut device, disk.size, sync)?;
        let partition = table.half().context("it has no half")?;
        self.sound_superblock()?.spare(Uuid::new_v4()).write(&mut device, partition, sync)?;
        table.write(&mut device, disk.size, sync)?;
        ashlar_disk::clear_marker(&mut device, sync)?;
        drop(device);
        Self::read(disk)?.context("the disk does not give back what was written")
    }

    /// Gives up what it holds, so that it is filled from `leader`.
    pub fn give_up(&self, leader: &Superblock) -> Result<()> {
        let mut device = open(&self.again()?.disk, OFlags::empty())?;
        Ok(leader.spare(Uuid::new_v4()).write(&mut device, &self.partition, sync)?)
    }

    /// Writes its table, if that is damaged or the flag differs, and shows the kernel its partitions.
    pub fn settle(&self, initialising: bool) -> Result<()> {
        let Self { mut table, disk, .. } = self.again()?;
        let entry = table.partition_mut(self.partition.number).context("it has no half")?;
        entry.flags = if initialising { entry.flags | INITIALISING } else { entry.flags & !INITIALISING };
        let mut device = open(&disk, OFlags::empty())?;
        ashlar_disk::clear_marker(&mut device, sync)?;
        table.write(&mut device, disk.size, sync)?;
        block::announce(&device, &disk.name, &table)
    }

    pub fn is_present(&self) -> bool {
        self.sequence.is_some() && sequence(&self.disk.name) == self.sequence
    }
}

impl Half {
    /// Whether both are the same disk, which has not been unplugged in between.
    pub fn is(&self, other: &Self) -> bool {
        other.disk.has_path(&self.disk.name)
            && (self.disk.name != other.disk.name || self.sequence == other.sequence)
    }

    /// Of its mirror.
    pub fn id(&self) -> Uuid {
        self.partition.mirror().unwrap_or_default()
    }

    pub fn sound_superblock(&self) -> Result<&Superblock> {
        self.superblock.as_ref().with_context(|| format!("the RAID superblock of {} is damaged", self.disk))
    }

    pub fn is_complete(&self) -> bool {
        self.superblock.as_ref().is_some_and(Superblock::is_complete)
    }

    pub fn is_initialising(&self) -> bool {
        self.partition.flags & INITIALISING != 0
    }

    pub fn device(&self) -> PathBuf {
        partition_device(&self.disk.name, self.partition.number)
    }

    pub fn esp(&self) -> PathBuf {
        partition_device(&self.disk.name, ESP_NUMBER)
    }
}

/// Every half in the machine, of any mirror, that answers in time.
pub async fn all() -> Vec<Half> {
    let disks =
        task::blocking("listing the disks", READ_LIMIT, || Ok(ashlar_disk::list(Path::new("/sys")))).await;
    let disks = disks.into_iter().flatten().filter(|disk| disk.size > 0 && !disk.optical);
    let read = |disk: DiskInfo| task::blocking("reading a disk", READ_LIMIT, move || Half::read(&disk));
    join_all(disks.map(read)).await.into_iter().flatten().flatten().collect()
}

pub async fn of_mirror(id: Uuid) -> Vec<Half> {
    all().await.into_iter().filter(|half| half.id() == id).collect()
}

/// Why a mirror does not run.
pub enum Obstacle {
    Diverged(Vec<Half>),
    /// It is whole, but this machine last ran from a half that is missing.
    Outdated(Box<Half>),
    Incomplete,
}

/// The halves to run from, a complete one first.
pub async fn current(halves: &[Half]) -> Result<Vec<Half>, Obstacle> {
    let (sound, superblocks): (Vec<_>, Vec<_>) =
        halves.iter().filter_map(|half| Some((half, half.superblock.as_ref()?))).unzip();
    let pick = |places: Vec<usize>| places.into_iter().map(|place| sound[place].clone()).collect::<Vec<_>>();
    let current = match judge(&superblocks) {
        Verdict::Run(places) => pick(places),
        Verdict::Diverged(places) => return Err(Obstacle::Diverged(pick(places))),
        Verdict::Incomplete => return Err(Obstacle::Incomplete),
    };
    if let [only] = &current[..] {
        let half = only.clone();
        let ask = move || Ok(last_run::was_without(&half));
        if task::blocking("reading a firmware variable", READ_LIMIT, ask).await.unwrap_or(false) {
            return Err(Obstacle::Outdated(only.clone().into()));
        }
    }
    Ok(current)
}

/// The halves of a mirror, once a slow disk has had its time. A half that cannot run alone waits for `leader_time`.
pub async fn gather(id: Uuid, leader_time: Duration) -> Vec<Half> {
    let (started, mut changes, mut is_first) = (Instant::now(), devices::changes(), true);
    loop {
        changes.mark_unchanged();
        let halves = of_mirror(id).await;
        let patience = match current(&halves).await.as_deref() {
            Ok([only]) if only.superblock.as_ref().is_some_and(Superblock::has_partner) => PARTNER_TIME,
            Ok(_) | Err(Obstacle::Diverged(_)) => return halves,
            Err(_) if leader_time.is_zero() => return halves,
            Err(_) => leader_time,
        };
        if std::mem::take(&mut is_first) {
            devices::settled(Duration::ZERO, patience).await;
            if devices::has_slow_disks() {
                log::info!("waiting up to {patience:?} for the mirror's other disk");
            }
        } else if started.elapsed() > patience || !devices::has_slow_disks() {
            return halves;
        } else {
            let _ = timeout(Duration::from_secs(2), changes.changed()).await;
        }
    }
}
