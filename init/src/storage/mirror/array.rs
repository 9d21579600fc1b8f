//! One of the kernel's RAID 1 arrays, through sysfs as its admin-guide/md.rst describes. Every call blocks.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;

const NEW_ARRAY: &str = "/sys/module/md_mod/parameters/new_array";
const ADD_NEW_DISK: libc::Ioctl = 0x4014_0921;

pub struct Array {
    /// Begins with "md_".
    name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Idle,
    /// With its progress in percent, as is the next.
    Copying(u8),
    Checking(u8),
}

fn numbers(device: &Path) -> Result<(u32, u32)> {
    let number = fs::metadata(device).with_context(|| format!("{} is gone", device.display()))?.rdev();
    Ok((rustix::fs::major(number), rustix::fs::minor(number)))
}

fn member(device: &Path) -> String {
    format!("dev-{}", device.file_name().unwrap_or_default().display())
}

/// Of "DONE / TOTAL". It is "none" or "delayed" until the work begins.
fn percent(completed: &str) -> Option<u8> {
    let (done, total) = completed.split_once(" / ")?;
    let (done, total): (u128, u128) = (done.parse().ok()?, total.parse().ok()?);
    u8::try_from((done * 100).checked_div(total)?).ok()
}

impl Array {
    /// Runs an array from its members' superblocks.
    pub fn assemble(name: &str, members: &[PathBuf]) -> Result<Self> {
        Self::start(name, |array| {
            array.set("metadata_version", "1.0")?;
            members.iter().try_for_each(|device| array.bind(device))
        })
    }

    /// Runs an array without superblocks, over two devices that begin with the same `size` bytes.
    pub fn of_copies(name: &str, members: &[PathBuf], size: u64) -> Result<Self> {
        Self::start(name, |array| {
            let kibibytes = (size / 1024).to_string();
            array.set("metadata_version", "none")?;
            array.set("level", "raid1")?;
            array.set("raid_disks", "2")?;
            array.set("component_size", &kibibytes)?;
            array.set("resync_start", "none")?;
            for (slot, device) in members.iter().enumerate() {
                array.bind(device)?;
                array.set(&format!("{}/size", member(device)), &kibibytes)?;
                array.set(&format!("{}/slot", member(device)), &slot.to_string())?;
            }
            Ok(())
        })
    }

    /// Nothing is left behind on failure.
    fn start(name: &str, describe: impl FnOnce(&Self) -> Result<()>) -> Result<Self> {
        match fs::write(NEW_ARRAY, name) {
            // One that has been stopped stays while anything has it open.
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                return Err(error).with_context(|| format!("cannot make the array {name}"));
            }
            _ => {}
        }
        let array = Self { name: name.into() };
        match describe(&array).and_then(|()| array.set("array_state", "active")) {
            Ok(()) => Ok(array),
            Err(error) => {
                let _ = array.stop();
                Err(error)
            }
        }
    }

    pub fn device(&self) -> PathBuf {
        Path::new("/dev").join(&self.name)
    }

    fn folder(&self) -> PathBuf {
        Path::new("/sys/block").join(&self.name).join("md")
    }

    fn set(&self, file: &str, value: &str) -> Result<()> {
        fs::write(self.folder().join(file), value)
            .with_context(|| format!("the kernel refused {value:?} for {file} of {}", self.name))
    }

    /// Empty once the array, or that member, is gone.
    fn get(&self, file: &str) -> String {
        fs::read_to_string(self.folder().join(file)).unwrap_or_default().trim().into()
    }

    fn bind(&self, device: &Path) -> Result<()> {
        let (major, minor) = numbers(device)?;
        self.set("new_dev", &format!("{major}:{minor}"))
    }

    /// Has the kernel write its superblocks, which it otherwise does only at the first write. Nothing else may be using
    /// the array.
    pub fn touch(&self) -> Result<()> {
        let (file, mut block) = (File::options().read(true).write(true).open(self.device())?, [0; 4096]);
        file.read_exact_at(&mut block, 0)?;
        file.write_all_at(&block, 0)?;
        Ok(file.sync_data()?)
    }

    /// Adds a device that has a superblock. Only this call, and not sysfs, lets the bitmap spare it a full copy.
    pub fn add(&self, device: &Path) -> Result<()> {
        let (array, (major, minor)) = (File::open(self.device())?, numbers(device)?);
        // `mdu_disk_info_t`: number, major, minor, raid_disk and state.
        let disk = [0, major, minor, 0, 0];
        #[allow(unsafe_code)]
        // SAFETY: the kernel reads five 32-bit numbers, which is what `disk` is.
        Errno::result(unsafe { libc::ioctl(array.as_raw_fd(), ADD_NEW_DISK, disk.as_ptr()) })
            .with_context(|| format!("the kernel refused to add {}", device.display()))?;
        Ok(())
    }

    fn has_state(&self, member: &str, state: &str) -> bool {
        self.get(&format!("{member}/state")).split(',').any(|word| word == state)
    }

    pub fn has(&self, device: &Path) -> bool {
        self.folder().join(member(device)).exists()
    }

    pub fn is_in_sync(&self, device: &Path) -> bool {
        self.has_state(&member(device), "in_sync")
    }

    pub fn is_faulty(&self, device: &Path) -> bool {
        self.has_state(&member(device), "faulty")
    }

    pub fn fail(&self, device: &Path) -> Result<()> {
        self.set(&format!("{}/state", member(device)), "faulty")
    }

    /// Lets go of the members that have failed, and says whether none is left. One stays until its last request ends.
    pub fn remove_faulty(&self) -> bool {
        let entries = fs::read_dir(self.folder()).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let faulty = names.filter(|name| name.starts_with("dev-") && self.has_state(name, "faulty"));
        faulty.filter(|name| self.set(&format!("{name}/state"), "remove").is_err()).count() == 0
    }

    pub fn activity(&self) -> Activity {
        let progress = percent(&self.get("sync_completed")).unwrap_or(0);
        match self.get("sync_action").as_str() {
            "check" => Activity::Checking(progress),
            "resync" | "recover" | "repair" if self.get("sync_completed") != "none" => {
                Activity::Copying(progress)
            }
            _ if self.get("resync_start") != "none" => Activity::Copying(progress),
            _ => Activity::Idle,
        }
    }

    /// Starts reading both members in full. A sector that one cannot read is written again from the other.
    pub fn check(&self) -> Result<()> {
        self.set("sync_action", "check")
    }

    /// As the last check found them.
    pub fn mismatched_bytes(&self) -> Result<u64> {
        Ok(self.get("mismatch_cnt").parse::<u64>().context("the array is gone")?.saturating_mul(512))
    }

    /// Fails while the array is in use.
    pub fn stop(&self) -> Result<()> {
        self.set("array_state", "clear")
    }
}

#[test]
fn progress_is_read_whatever_the_kernel_shows() {
    let shown = ["none", "delayed", "0 / 0", "512 / 2048", "2048 / 2048"];
    assert_eq!(shown.map(percent), [None, None, None, Some(25), Some(100)]);
}
