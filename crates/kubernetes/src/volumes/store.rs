//! Each volume is a file of its whole size on a loop device. So its size is enforced, and its room is its own.
//!
//! A volume exists once its record, NAME.json, does. That is written last.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_daemon::task::blocking;
use ashlar_disk::files::replace_private;
use ashlar_formats::units::ByteSize;
use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::{Volume, is_name, path};
use crate::pods::entries;
use crate::{COMMAND_LIMIT, command};

pub const MOUNTS: &str = "/run/volumes/";
/// In /var/lib, or at the top of a data disk.
const FOLDER: &str = "kubernetes-volumes";
const LOSETUP: &str = "/usr/sbin/losetup";
const DISK_LIMIT: Duration = Duration::from_secs(600);
/// Discarding or zeroing would punch holes in the file, and give its room away.
const MKFS: &str = "/usr/sbin/mke2fs -q -F -t ext4 -T default -b 4096 -m 0 -e remount-ro -E nodiscard,assume_storage_prezeroed=1";

/// How much more volumes may take. The kubelet evicts pods when the state volume has less than 15% free.
fn room(size: u64, free: u64, is_state: bool) -> u64 {
    free.saturating_sub(if is_state { size / 5 } else { size / 100 })
}

/// The loop device of `file`, which is set up if it has none.
async fn device(file: &Path) -> Result<String> {
    let find = [LOSETUP, "--find", "--show", "--nooverlap", "--direct-io=on", &file.to_string_lossy()];
    Ok(command(&find, "", COMMAND_LIMIT).await?.trim().into())
}

/// Lets go of the files of volumes, the kubelet's included, so that their disks can be unmounted.
pub async fn detach_loops() {
    for device in entries("/sys/block") {
        let file = fs::read_to_string(device.join("loop/backing_file")).unwrap_or_default();
        if file.starts_with("/var/lib/kubelet/") || file.contains(&format!("/{FOLDER}/")) {
            let device = Path::new("/dev").join(device.file_name().unwrap_or_default());
            let _ = command(&[LOSETUP, "--detach", &device.to_string_lossy()], "", COMMAND_LIMIT).await;
        }
    }
    // One that is still mounted is no folder that can be removed.
    for folder in entries(MOUNTS) {
        let _ = (fs::remove_file(folder.join("device")), fs::remove_dir(folder));
    }
}

/// The folders that volumes are in, by data disk.
pub struct Store(BTreeMap<String, PathBuf>);

impl Store {
    pub fn new(mut disks: BTreeMap<String, PathBuf>) -> Self {
        disks.insert(String::new(), "/var/lib".into());
        Self(disks.into_iter().map(|(name, top)| (name, top.join(FOLDER))).collect())
    }

    fn file(&self, name: &str, Volume { disk, .. }: &Volume) -> Result<PathBuf> {
        let folder =
            self.0.get(disk).with_context(|| format!("this node has no data disk {disk:?} mounted"))?;
        Ok(folder.join(name))
    }

    pub fn volumes(&self) -> Result<BTreeMap<String, Volume>> {
        let mut all = BTreeMap::new();
        for (disk, folder) in &self.0 {
            let files = match fs::read_dir(folder) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                files => files?,
            };
            for file in files {
                let file = file?.path();
                let Some(name) = file.file_name().and_then(|name| name.to_str()) else { continue };
                if let Some(name) = name.strip_suffix(".json").filter(|name| is_name(name)) {
                    let volume: Volume = serde_json::from_slice(&fs::read(&file)?)?;
                    all.insert(name.into(), Volume { disk: disk.clone(), ..volume });
                } else if name.ends_with(".draft") {
                    fs::remove_file(&file)?;
                }
            }
        }
        Ok(all)
    }

    async fn allocate(file: PathBuf, volume: &Volume) -> Result<()> {
        let (bytes, is_state) = (volume.bytes, volume.disk.is_empty());
        blocking(DISK_LIMIT, move || {
            let folder = file.parent().context("a volume has a folder")?;
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            let (disk, before) = (statvfs(folder)?, file.metadata().map_or(0, |it| it.len()));
            let most = before + room(disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize, is_state);
            ensure!(
                bytes <= most,
                "there is room for {}, not {}; ask for less, or add a data disk",
                ByteSize(most),
                ByteSize(bytes)
            );
            let file = File::options().write(true).create(true).truncate(false).open(&file)?;
            fallocate(&file, FallocateFlags::empty(), 0, bytes)?;
            Ok(file.sync_all()?)
        })
        .await
    }

    async fn record(file: &Path, volume: &Volume) -> Result<()> {
        let (path, text) = (file.with_extension("json"), serde_json::to_vec(volume)?);
        blocking(DISK_LIMIT, move || replace_private(&path, &text)).await
    }

    pub async fn create(&self, name: &str, volume: &Volume) -> Result<()> {
        let file = self.file(name, volume)?;
        let draft = file.with_extension("draft");
        Self::allocate(draft.clone(), volume).await?;
        if !volume.is_block {
            let draft = draft.to_string_lossy();
            command(&Vec::from_iter(MKFS.split(' ').chain([&*draft])), "", DISK_LIMIT).await?;
        }
        // Again, since mke2fs gives back what it takes to be zeros.
        Self::allocate(draft.clone(), volume).await?;
        fs::rename(draft, &file)?;
        Self::record(&file, volume).await?;
        log::info!("made {name} for {}: {}", volume.claim, ByteSize(volume.bytes));
        Ok(())
    }

    /// While it is in use. Each step can be done again.
    pub async fn grow(&self, name: &str, volume: &Volume, bytes: u64) -> Result<()> {
        let (file, grown) = (self.file(name, volume)?, Volume { bytes, ..volume.clone() });
        self.attach(name, volume).await?;
        Self::allocate(file.clone(), &grown).await?;
        let device = device(&file).await?;
        command(&[LOSETUP, "--set-capacity", &device], "", COMMAND_LIMIT).await?;
        if !volume.is_block {
            command(&["/usr/sbin/resize2fs", &device], "", DISK_LIMIT).await?;
            Self::allocate(file.clone(), &grown).await?;
        }
        Self::record(&file, &grown).await?;
        log::info!("grew {name} to {}", ByteSize(bytes));
        Ok(())
    }

    pub async fn attach(&self, name: &str, volume: &Volume) -> Result<()> {
        let place = PathBuf::from(path(name, volume.is_block));
        if place.exists() {
            return Ok(());
        }
        let (folder, device) = (Path::new(MOUNTS).join(name), device(&self.file(name, volume)?).await?);
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        if volume.is_block {
            return Ok(symlink(device, place)?);
        }
        blocking(DISK_LIMIT, move || {
            mount(&device, &folder, "ext4", MountFlags::NODEV | MountFlags::NOSUID, c"noinit_itable")
                .context("cannot mount it")?;
            if !place.exists() {
                // Any user that a pod runs as can write here.
                let draft = place.with_extension("new");
                fs::create_dir_all(&draft)?;
                fs::set_permissions(&draft, Permissions::from_mode(0o777))?;
                fs::rename(draft, place)?;
                File::open(folder)?.sync_all()?;
            }
            anyhow::Ok(())
        })
        .await
    }

    pub async fn delete(&self, name: &str, volume: &Volume) -> Result<()> {
        let (file, folder) = (self.file(name, volume)?, Path::new(MOUNTS).join(name));
        let device = device(&file).await?;
        match unmount(&folder, UnmountFlags::empty()) {
            Ok(()) | Err(Errno::INVAL | Errno::NOENT) => {}
            Err(error) => return Err(error).context("cannot unmount it"),
        }
        command(&[LOSETUP, "--detach", &device], "", COMMAND_LIMIT).await?;
        let _ = (fs::remove_file(folder.join("device")), fs::remove_dir(folder));
        blocking(DISK_LIMIT, move || {
            // A power cut after this leaves a volume with no data, which the same order deletes.
            File::create(&file)?.sync_all()?;
            fs::remove_file(file.with_extension("json")).and_then(|()| fs::remove_file(file))
        })
        .await?;
        log::info!("deleted {name}, which was for {}", volume.claim);
        Ok(())
    }
}

#[test]
fn volumes_leave_a_fifth_of_the_state_volume_free() {
    assert_eq!([room(1000, 700, true), room(1000, 100, true), room(1000, 700, false)], [500, 0, 690]);
}
