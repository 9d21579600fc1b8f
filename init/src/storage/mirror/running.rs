//! A mirror that runs: its array, and which disks are in it.
//!
//! A system disk is in the array only while its ESP and root slots are up to date too. They are copied before it
//! joins, and it is expelled if a later write to them fails. So the RAID superblocks alone say which disk is behind.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ashlar_disk::{INITIALISING, Partition, md};
use ashlar_formats::storage::HalfState;
use tokio::sync::Notify;
use uuid::Uuid;

use super::array::{Activity, Array};
use super::boot_files::{self, Depth, Source};
use super::half::Half;
use super::last_run;
use crate::device_mapper::{self, Target};
use crate::node::Node;
use crate::task::lock;
use crate::{config, install};

/// For the kernel to act on a member's failure.
const KERNEL_TIME: Duration = Duration::from_secs(60);

#[derive(Clone)]
struct Member {
    half: Half,
    /// What the array has: the half's partition, or a device in front of it.
    device: PathBuf,
}

/// A half that is not in the array, and does not join it unasked until it is plugged in again.
#[derive(Clone)]
pub struct Outsider {
    pub half: Half,
    pub state: HalfState,
    pub why: String,
}

pub struct Look {
    /// Each with whether it is in sync.
    pub members: Vec<(Half, bool)>,
    pub outsiders: Vec<Outsider>,
    pub activity: Activity,
}

pub struct Mirror {
    pub node: Arc<Node>,
    /// The name of a data disk. None for the system's.
    pub volume: Option<String>,
    pub id: Uuid,
    pub(super) array: Array,
    /// One or two. The first is complete.
    members: Mutex<Vec<Member>>,
    outsiders: Mutex<Vec<Outsider>>,
    /// Held while a half joins, and while tables, ESPs or slots are written.
    writing: Mutex<()>,
    /// Held while a member is failed, so that two threads cannot fail one each, and while the firmware is told.
    changing: Mutex<()>,
    is_initialising: AtomicBool,
    is_closed: AtomicBool,
    pub(super) is_scrub_wanted: AtomicBool,
    /// The members, or the outsiders, have changed.
    pub(super) changed: Notify,
}

fn until(what: &str, mut is_done: impl FnMut() -> bool) -> Result<()> {
    let deadline = Instant::now() + KERNEL_TIME;
    while !is_done() {
        ensure!(Instant::now() < deadline, "{what} took longer than {KERNEL_TIME:?}");
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

/// Of the device in front of a partition that was in use when it became a half.
fn front_name(id: Uuid) -> String {
    format!("ashlar-half-{}", id.simple())
}

/// These only look at memory.
impl Mirror {
    /// The disks in the array. The first is complete.
    pub fn halves(&self) -> Vec<Half> {
        lock(&self.members).iter().map(|member| member.half.clone()).collect()
    }

    pub fn leader(&self) -> Half {
        lock(&self.members)[0].half.clone()
    }

    pub fn device(&self) -> PathBuf {
        self.array.device()
    }

    /// The leader's entry, as far as it is the volume's.
    pub fn partition(&self) -> Partition {
        let half = self.leader().partition;
        let flags = if self.is_initialising.load(Ordering::Relaxed) { INITIALISING } else { 0 };
        Partition { size: md::volume_size(&half), flags, ..half }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    pub(super) fn outsider(&self, half: &Half) -> Option<Outsider> {
        lock(&self.outsiders).iter().find(|outsider| outsider.half.is(half)).cloned()
    }

    fn shut_out(&self, half: &Half, state: HalfState, why: String) {
        let mut outsiders = lock(&self.outsiders);
        outsiders.retain(|old| old.half.disk.name != half.disk.name);
        outsiders.push(Outsider { half: half.clone(), state, why });
    }
}

/// These block.
impl Mirror {
    /// Runs the array from `halves`, which have every write. `is_in_use` says that dm-crypt has the only one open.
    pub(super) fn assemble(node: Arc<Node>, halves: Vec<Half>, is_in_use: bool) -> Result<Self> {
        let first = halves.first().context("it has no disk")?.clone();
        let volume = first.table.data_volume().map(|partition| partition.name.clone());
        // A flag on one disk alone is from a format that had ended, or a reset that had not begun.
        let is_initialising = halves.iter().filter(|half| half.is_complete()).all(Half::is_initialising);
        let (mut members, mut outsiders) = (Vec::new(), Vec::new());
        for half in halves {
            match half.settle(is_initialising) {
                Ok(()) => members.push(Member { device: half.device(), half }),
                Err(error) => {
                    outsiders.push(Outsider { half, state: HalfState::Failed, why: format!("{error:#}") })
                }
            }
        }
        let Some(leader) = members.first_mut().filter(|member| member.half.is_complete()) else {
            bail!("{}", outsiders.first().map_or("it has no complete half", |outsider| &outsider.why));
        };
        if is_in_use {
            // The kernel lets device-mapper devices share a partition, but not md and one of them.
            let parameters = format!("{} 0", leader.device.display());
            let size = leader.half.partition.size;
            let target = Target { kind: "linear", size, parameters: &parameters, read_only: false };
            leader.device = device_mapper::create(&front_name(first.id()), &target)?;
        }
        let name = match volume {
            Some(_) => format!("md_data_{:08x}", first.id().as_fields().0),
            None => "md_state".into(),
        };
        let devices: Vec<_> = members.iter().map(|member| member.device.clone()).collect();
        let array = Array::assemble(&name, &devices)?;
        members.retain(|member| array.has(&member.device));
        let mirror = Self {
            node,
            volume,
            id: first.id(),
            array,
            members: members.into(),
            outsiders: outsiders.into(),
            writing: Mutex::default(),
            changing: Mutex::default(),
            is_initialising: is_initialising.into(),
            is_closed: false.into(),
            is_scrub_wanted: false.into(),
            changed: Notify::new(),
        };
        let start = || {
            ensure!(!mirror.halves().is_empty(), "the kernel took none of its disks");
            mirror.note();
            // The missing half is struck off before anything is written to the ESP.
            if mirror.halves().len() < 2 { mirror.array.touch() } else { Ok(()) }
        };
        match start() {
            Ok(()) => Ok(mirror),
            Err(error) => {
                let _ = mirror.close();
                Err(error)
            }
        }
    }

    fn is_sound(&self, member: &Member) -> bool {
        member.half.is_present() && self.array.is_in_sync(&member.device)
    }

    /// Whether the volume can still be read and written.
    pub fn is_present(&self) -> bool {
        lock(&self.members).clone().iter().any(|member| self.is_sound(member))
    }

    /// Tells the firmware whether the leader is the only half with every write.
    pub(super) fn note(&self) {
        let (_changing, members) = (lock(&self.changing), lock(&self.members).clone());
        let sound: Vec<_> = members.iter().filter(|member| self.is_sound(member)).collect();
        let fault = sound.first().and_then(|first| last_run::set(&first.half, sound.len() < 2).err());
        let warning = fault.map(|error| format!("an outdated half would not be noticed: {error:#}"));
        self.node.warn(&format!("mirror {}", self.id), warning);
    }

    /// Takes `half` out of the array, and returns once the other's superblock says so. The last whole one stays.
    fn expel(&self, half: &Half, why: String) -> Result<()> {
        let (changing, members) = (lock(&self.changing), lock(&self.members).clone());
        let Some(gone) = members.iter().find(|member| member.half.is(half)) else { return Ok(()) };
        let left = members.iter().find(|member| !member.half.is(half) && self.is_sound(member));
        let left = left.with_context(|| format!("{}: {why}, and no other disk is whole", half.disk))?;
        if self.array.has(&gone.device) {
            self.array.fail(&gone.device)?;
        }
        lock(&self.members).retain(|member| !member.half.is(half));
        drop(changing);
        log::warn!("{} has left the mirror: {why}", half.disk);
        self.shut_out(half, HalfState::Failed, why);
        self.changed.notify_one();
        self.note();
        let struck = gone.half.sound_superblock()?;
        until("recording a disk's failure", || {
            left.half.again().is_ok_and(|now| now.superblock.is_some_and(|it| !it.counts(struck)))
        })
    }

    /// Expels a member that the kernel has failed, or whose disk has gone while nothing was written.
    fn expel_failed(&self) -> Result<()> {
        let members = lock(&self.members).clone();
        if members.iter().any(|member| self.is_sound(member)) {
            for Member { half, device } in members {
                if !half.is_present() {
                    self.expel(&half, "it has gone".into())?;
                } else if self.array.is_faulty(&device) {
                    self.expel(&half, "a read or write has failed".into())?;
                }
            }
        }
        Ok(())
    }

    /// Lets go of the disks that have been expelled, and says whether that is done.
    fn release(&self) -> bool {
        let is_done = self.array.remove_faulty();
        if lock(&self.members).iter().all(|member| member.device == member.half.device()) {
            // Most mirrors never had one.
            let _ = device_mapper::remove(&front_name(self.id));
        }
        is_done
    }

    pub(super) fn look(&self) -> Look {
        self.expel_failed().unwrap_or_else(|error| log::warn!("{error:#}"));
        let members = lock(&self.members).clone();
        if members.len() < 2 {
            // A join may be waiting for the same.
            if let Ok(_writing) = self.writing.try_lock() {
                self.release();
            }
        }
        let members = members.iter().map(|member| (member.half.clone(), self.is_sound(member))).collect();
        let mut outsiders = lock(&self.outsiders).clone();
        outsiders.retain(|outsider| outsider.half.is_present());
        Look { members, outsiders, activity: self.array.activity() }
    }

    /// Writes to the leader's disk, and then lets `follow` do the same to the other. That one is expelled if it fails.
    pub(super) fn write<T>(
        &self,
        lead: impl FnOnce(&Half) -> Result<T>,
        follow: impl FnOnce(&Half, &Half, &Result<T>) -> Result<()>,
    ) -> Result<T> {
        let _writing = lock(&self.writing);
        self.expel_failed()?;
        let halves = self.halves();
        let result = lead(&halves[0]);
        match halves.get(1).map(|other| (other, follow(&halves[0], other, &result))) {
            Some((_, Err(error))) if error.is::<Source>() => result.and(Err(error)),
            Some((other, Err(error))) => self.expel(other, format!("{error:#}")).and(result),
            _ => result,
        }
    }

    /// Does the same to each disk.
    pub(super) fn write_each<T>(&self, write: impl Fn(&Half) -> Result<T>) -> Result<T> {
        self.write(&write, |_, other, led| if led.is_ok() { write(other).map(drop) } else { Ok(()) })
    }

    /// Changes the leader's boot files, and copies the change.
    pub(super) fn write_boot_files<T>(&self, change: impl FnOnce(&Half) -> Result<T>) -> Result<T> {
        self.write(change, |leader, other, _| boot_files::copy(&self.node, leader, other, Depth::Changes))
    }

    /// Gives or takes back leave to format the volume.
    pub fn set_initialising(&self, initialising: bool) -> Result<()> {
        self.write_each(|half| {
            half.settle(initialising)?;
            self.is_initialising.store(initialising, Ordering::Relaxed);
            Ok(())
        })
    }

    /// Has `half` filled from the leader, unless it has writes of its own. A failure shuts it out.
    pub(super) fn join(&self, half: &Half) -> Result<()> {
        let _writing = lock(&self.writing);
        let halves = self.halves();
        if halves.iter().any(|member| member.is(half)) {
            return Ok(());
        }
        ensure!(halves.len() < 2 && !self.is_closed(), "the mirror has two disks");
        let joined = self.add_member(&halves[0], half);
        match &joined {
            Ok(()) => lock(&self.outsiders).retain(|outsider| !outsider.half.is(half)),
            Err(error) if error.is::<Diverged>() => {
                self.shut_out(half, HalfState::Diverged, error.to_string())
            }
            Err(error) => self.shut_out(half, HalfState::Failed, format!("{error:#}")),
        }
        self.changed.notify_one();
        joined
    }

    fn add_member(&self, leader: &Half, half: &Half) -> Result<()> {
        let (leader, half) = (leader.again()?, half.again()?);
        let (ours, theirs) = (leader.sound_superblock()?, half.sound_superblock()?);
        ensure!(theirs.can_follow(ours), Diverged);
        let places =
            |it: &Half| Vec::from_iter(it.table.partitions.iter().map(|it| (it.number, it.start, it.size)));
        ensure!(places(&half) == places(&leader), "its partitions are not those of the other disk");
        until("letting go of the old disk", || self.release())?;
        // The bitmap tells what a whole half has missed. Any other is copied in full, under a new number.
        if !theirs.is_complete() || theirs.events >= ours.events {
            half.give_up(ours)?;
        }
        half.settle(self.is_initialising.load(Ordering::Relaxed))?;
        if self.volume.is_none() {
            log::info!("copying the boot files to {}", half.disk);
            // A used ticket would stay in the clusters that the copy frees. A new disk has no file system yet.
            let _ = config::erase_tickets(&half.esp());
            boot_files::copy(&self.node, &leader, &half, Depth::Everything)?;
            let entered = install::enter_in_firmware(&self.node.image.name, &[&leader.disk, &half.disk]);
            let warning = entered.err().map(|error| format!("{} has no boot entry: {error:#}", half.disk));
            self.node.warn("mirror's boot entry", warning);
        }
        // With its new number, if it has one.
        let half = half.again()?;
        self.array.add(&half.device())?;
        log::info!("{} has joined the mirror", half.disk);
        lock(&self.members).push(Member { device: half.device(), half });
        Ok(())
    }

    /// Fails while the volume is in use.
    pub fn close(&self) -> Result<()> {
        if !self.is_closed() {
            self.array.stop()?;
            self.is_closed.store(true, Ordering::Relaxed);
            self.changed.notify_one();
            let _ = device_mapper::remove(&front_name(self.id));
        }
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it has run without the other disk")]
struct Diverged;
