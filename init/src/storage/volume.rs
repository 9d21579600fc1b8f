//! A partition, or a mirror of two, with ext4 on it, encrypted or plain: the state volume, or a data disk's.
//!
//! A volume is formatted only while its GPT entry has the initialising bit, and the bit is cleared only when
//! all of it is on the disk. So a half-made volume is made again, and a damaged one never is.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_disk::luks::{CIPHER, DATA_OFFSET, Header, SECTOR_SIZE};
use ashlar_disk::{INITIALISING, Partition, partition_device};
use ashlar_formats::disk::DiskInfo;
use ashlar_formats::storage::{RecoveryKey, WrappedKey};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use zeroize::Zeroizing;

use super::ext4::{self, Check};
use super::mirror::Mirror;
use super::seal::Seal;
use super::secret::VolumeKey;
use super::{DISK_LIMIT, block, cryptsetup, partitions};
use crate::node::Node;
use crate::{device_mapper, devices, task};

const CLOSE_LIMIT: Duration = Duration::from_secs(20);

pub enum Found {
    /// Not made yet, or not completely.
    New,
    Plain,
    Encrypted(Header),
}

pub struct Volume {
    pub disk: DiskInfo,
    pub partition: Partition,
    pub folder: PathBuf,
    /// With one, `disk` and `partition` are those of the half that led when it started.
    pub mirror: Option<Arc<Mirror>>,
    /// Its partition has become a mirror's half while it was in use.
    pub becomes_mirror: bool,
    mapper_name: String,
    /// The dm-crypt device, while there is one.
    mapped: Option<PathBuf>,
    mounted: bool,
    erased: bool,
    /// The header has been rid of recovery copies for earlier owners, or that has been tried.
    is_tidy: bool,
}

impl Volume {
    pub fn new(disk: DiskInfo, partition: Partition, mapper_name: String, folder: PathBuf) -> Self {
        Self {
            disk,
            partition,
            folder,
            mirror: None,
            becomes_mirror: false,
            mapper_name,
            mapped: None,
            mounted: false,
            erased: false,
            is_tidy: false,
        }
    }

    pub fn mirrored(mirror: Arc<Mirror>, mapper_name: String, folder: PathBuf) -> Self {
        let volume = Self::new(mirror.leader().disk, mirror.partition(), mapper_name, folder);
        Self { mirror: Some(mirror), ..volume }
    }

    pub fn device(&self) -> PathBuf {
        match &self.mirror {
            Some(mirror) => mirror.device(),
            None => partition_device(&self.disk.name, self.partition.number),
        }
    }

    /// The device that the file system is on.
    pub fn inner_device(&self) -> PathBuf {
        self.mapped.clone().unwrap_or_else(|| self.device())
    }

    pub fn is_mounted(&self) -> bool {
        self.mounted
    }

    /// Starts no program.
    pub async fn examine(&self) -> Result<Found> {
        if self.partition.flags & INITIALISING != 0 {
            return Ok(Found::New);
        }
        let device = self.device();
        task::blocking("reading a volume's header", DISK_LIMIT, move || {
            Ok(Header::read(&mut File::open(device)?, 0)?.map_or(Found::Plain, Found::Encrypted))
        })
        .await
    }

    pub async fn header(&self) -> Result<Header> {
        match self.examine().await? {
            Found::Encrypted(header) => Ok(header),
            Found::New | Found::Plain => anyhow::bail!("the volume is not encrypted"),
        }
    }

    /// Makes a new volume. With a key it is encrypted, and its header holds `seal` and the recovery key.
    pub async fn format(&mut self, key: Option<&VolumeKey>, seal: Option<&Seal>, owner: &str) -> Result<()> {
        ensure!(self.partition.flags & INITIALISING != 0, "the volume is already made");
        self.close().await?;
        self.zero_start().await?;
        let device = self.device();
        if let Some(key) = key {
            let recovery = key.wrapped_recovery_key(owner).await?;
            cryptsetup::format(&device, key).await?;
            self.map(key).await?;
            let tokens = async {
                cryptsetup::add_token(&device, WrappedKey::TOKEN, &recovery).await?;
                match seal {
                    Some(seal) => cryptsetup::add_token(&device, Seal::TOKEN, seal).await,
                    None => Ok(()),
                }
            };
            let inner = self.inner_device();
            let (tokens, file_system) = tokio::join!(tokens, ext4::format(&inner));
            tokens.and(file_system)?;
        } else {
            ext4::format(&device).await?;
        }
        task::blocking("syncing a new volume", DISK_LIMIT, move || Ok(File::open(device)?.sync_all()?))
            .await?;
        self.set_initialising(false).await
    }

    async fn set_initialising(&mut self, initialising: bool) -> Result<()> {
        let (disk, partition, mirror) = (self.disk.clone(), self.partition.clone(), self.mirror.clone());
        let write = move || match mirror {
            Some(mirror) => mirror.set_initialising(initialising),
            None => partitions::set_initialising(&disk, &partition, initialising),
        };
        task::blocking("writing a partition table", DISK_LIMIT, write).await?;
        self.partition.flags = if initialising { INITIALISING } else { 0 };
        Ok(())
    }

    /// Takes away both LUKS headers and every key slot, or a plain volume's superblock.
    async fn zero_start(&self) -> Result<()> {
        static ZEROS: [u8; 1 << 16] = [0; _];
        let device = self.device();
        task::blocking("erasing a volume's header", DISK_LIMIT, move || {
            let file = File::options().write(true).open(device)?;
            (0..DATA_OFFSET).step_by(ZEROS.len()).try_for_each(|offset| file.write_all_at(&ZEROS, offset))?;
            Ok(file.sync_all()?)
        })
        .await
    }

    async fn map(&mut self, key: &VolumeKey) -> Result<()> {
        // Without it the kernel falls back to AES in software.
        let _ = devices::load_module("aesni-intel").await;
        devices::load_module("dm-crypt").await?;
        self.mapped = Some(self.load_crypt(self.device(), key, device_mapper::create).await?);
        Ok(())
    }

    /// Has an encrypted volume that is in use go through `mirror`, whose one half is its partition.
    pub async fn move_onto(&mut self, mirror: Arc<Mirror>, key: &VolumeKey) -> Result<()> {
        self.load_crypt(mirror.device(), key, device_mapper::replace).await?;
        self.mirror = Some(mirror);
        Ok(())
    }

    /// Sets up dm-crypt from constants: a changed header cannot choose a weaker cipher.
    async fn load_crypt<T: Send + 'static>(
        &self,
        device: PathBuf,
        key: &VolumeKey,
        load: fn(&str, &device_mapper::Target) -> Result<T>,
    ) -> Result<T> {
        let (name, size) = (self.mapper_name.clone(), self.partition.size.saturating_sub(DATA_OFFSET));
        let parameters = Zeroizing::new(format!(
            "{CIPHER} {} 0 {} {} 2 allow_discards sector_size:{SECTOR_SIZE}",
            *key.to_hex(),
            device.display(),
            DATA_OFFSET / 512
        ));
        let create = move || {
            let target =
                device_mapper::Target { kind: "crypt", size, parameters: &parameters, read_only: false };
            load(&name, &target)
        };
        task::blocking("setting up encryption", DISK_LIMIT, create).await
    }

    /// `key` is known to fit.
    pub async fn mount(&mut self, key: Option<&VolumeKey>, check: Check) -> Result<()> {
        if let (Some(key), None) = (key, &self.mapped) {
            self.map(key).await?;
        }
        if !self.mounted {
            ext4::mount(&self.inner_device(), &self.folder, check).await?;
            self.mounted = true;
        }
        Ok(())
    }

    pub async fn recover_key(&self, recovery: &RecoveryKey) -> Result<VolumeKey> {
        // Before cryptsetup is let loose on the header.
        self.header().await?.key_digest()?;
        cryptsetup::volume_key(&self.device(), recovery).await
    }

    /// From the key itself if that is known, since anyone who held the disk could have changed the header.
    pub async fn recovery_key(&self, key: Option<&VolumeKey>, owner: &str) -> Result<WrappedKey> {
        match key {
            Some(key) => key.wrapped_recovery_key(owner).await,
            None => {
                let copies = ashlar_disk::recovery::keys_in_header(&self.header().await?)?;
                copies.into_iter().max_by_key(|copy| copy.recipient == owner).context("there is no copy")
            }
        }
    }

    /// Sees to it that the header has the recovery key encrypted to `owner`, who changes when an update rotates
    /// that key.
    pub async fn copy_for_owner(&self, header: &Header, key: &VolumeKey, owner: &str) -> Result<()> {
        if ashlar_disk::recovery::keys_in_header(header)
            .is_ok_and(|copies| copies.iter().any(|copy| copy.recipient == owner))
        {
            return Ok(());
        }
        cryptsetup::add_token(&self.device(), WrappedKey::TOKEN, &key.wrapped_recovery_key(owner).await?)
            .await
    }

    /// Removes the copies for earlier owners, but not while the version that names another is on trial.
    pub async fn drop_old_recovery_copies(&mut self, node: &Node) {
        if self.is_tidy || self.mapped.is_none() || !self.mounted || !node.status.borrow().update.settled {
            return;
        }
        self.is_tidy = true;
        let remove = async {
            let copies = self.header().await?.tokens::<WrappedKey>(WrappedKey::TOKEN).collect::<Vec<_>>();
            let (current, old): (Vec<_>, Vec<_>) =
                (copies.into_iter().filter_map(|(id, copy)| Some((id, copy?))))
                    .partition(|(_, copy)| copy.recipient == node.image.trust.recovery);
            for (id, _) in old.into_iter().filter(|_| !current.is_empty()) {
                cryptsetup::remove_token(&self.device(), id).await?;
            }
            anyhow::Ok(())
        };
        remove
            .await
            .unwrap_or_else(|error| log::warn!("cannot remove an old copy of the recovery key: {error:#}"));
    }

    /// Whether the kernel still has its disk. One that is plugged in again gets another name while this one is held.
    pub fn is_present(&self) -> bool {
        match &self.mirror {
            Some(mirror) => mirror.is_present(),
            None => std::path::Path::new("/sys/block").join(&self.disk.name).exists(),
        }
    }

    /// Dooms the volume, which may be in use. From the first write on, the next boot makes a new one.
    pub async fn erase(&mut self) -> Result<()> {
        self.set_initialising(true).await?;
        self.erased = true;
        // A plain file system that is mounted is wiped when it is closed.
        if self.mapped.is_some() || !self.mounted { self.zero_start().await } else { Ok(()) }
    }

    /// Closes it for good, and stops its mirror.
    pub async fn release(&mut self) -> Result<()> {
        self.close().await?;
        match self.mirror.clone() {
            Some(mirror) => task::blocking("stopping a mirror", CLOSE_LIMIT, move || mirror.close()).await,
            None => Ok(()),
        }
    }

    pub async fn close(&mut self) -> Result<()> {
        if self.mounted {
            let folder = self.folder.clone();
            task::blocking("unmounting", CLOSE_LIMIT, move || {
                match unmount(&folder, UnmountFlags::NOFOLLOW) {
                    // At shutdown init has been there first.
                    Ok(()) | Err(Errno::INVAL | Errno::NOENT) => Ok(()),
                    Err(error) => Err(error).with_context(|| format!("cannot unmount {}", folder.display())),
                }
            })
            .await?;
            self.mounted = false;
        }
        if self.mapped.is_some() {
            let name = self.mapper_name.clone();
            task::blocking("ending encryption", CLOSE_LIMIT, move || device_mapper::remove(&name)).await?;
            self.mapped = None;
        }
        if std::mem::take(&mut self.erased) {
            self.zero_start().await?;
            let (device, size) = (self.device(), self.partition.size);
            let discard = move || block::discard(&File::options().write(true).open(device)?, size);
            if let Err(error) = task::blocking("discarding", CLOSE_LIMIT, discard).await {
                log::info!("{} keeps the erased volume's blocks: {error:#}", self.disk.name);
            }
        }
        Ok(())
    }
}
