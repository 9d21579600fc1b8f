//! Opens the state volume at /var, and reports on it.
//!
//! ```text
//! finish the layout → read the header → unseal, or seal a new key ─ extend PCR 11 → format if new → mount
//! ```
//!
//! Left of the extension only init's own parsers see the disk. So whatever a substituted volume does to
//! cryptsetup, e2fsck, the kernel or a service, the real volume's key is already out of reach. A mirror is the one
//! exception: the kernel reads its bitmap, and a superblock that init has checked, before that.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ashlar_formats::storage::{Encryption, Identity, RecoveryKey, Shortage, Usage, VolumeState, WrappedKey};
use ashlar_formats::text::printable;

use super::ext4::{self, Check};
use super::flags::{MAY_BE_WEAK, WAS_ENCRYPTED};
use super::identity::{self, OtherMachine};
use super::reseal::{self, Existing, Resealer};
use super::rules::{self, Machine};
use super::seal::{self, Chip, Seal};
use super::secret::VolumeKey;
use super::volume::{Found, Volume};
use super::{DISK_LIMIT, Locked, mirror, partitions};
use crate::node::{Node, Origin};
use crate::{machine, task};

const FOLDER: &str = "/var";
const MAPPER_NAME: &str = "ashlar-state";

#[derive(Clone, Copy, PartialEq, Eq)]
enum KeySource {
    Seal,
    WeakSeal,
    Operator,
}

pub struct State {
    node: Arc<Node>,
    chip: Chip,
    may_be_weak: bool,
    /// None until the disk is laid out, and in boots that have no disk.
    volume: Option<Volume>,
    found: Found,
    key: Option<(VolumeKey, KeySource)>,
    /// Why the TPM gave no key, from the one attempt that a boot has.
    unsealing_fault: Option<String>,
    /// Why the header's seals are not as they should be.
    sealing_fault: Option<String>,
    /// It is mounted, but was last used in another machine. To everything else it is not open, so no service starts,
    /// no data disk is touched, and the node's keys are not used.
    is_held: bool,
    outcome: (VolumeState, Option<String>),
}

impl State {
    pub async fn new(node: Arc<Node>) -> Self {
        let secure_boot = node.status.borrow().boot.secure_boot;
        Self {
            node,
            chip: Chip::find(secure_boot).await,
            may_be_weak: machine::is_virtual() || MAY_BE_WEAK.is_set().await,
            volume: None,
            found: Found::New,
            key: None,
            unsealing_fault: None,
            sealing_fault: None,
            is_held: false,
            outcome: (VolumeState::Opening, None),
        }
    }

    pub fn is_mounted(&self) -> bool {
        self.outcome.0 == VolumeState::Mounted
    }

    fn setting(&self) -> Option<Encryption> {
        self.node.config.borrow().storage.encryption
    }

    fn machine(&self, was_encrypted: bool) -> Machine {
        Machine {
            tpm: self.chip.present,
            secure_boot: self.node.status.borrow().boot.secure_boot,
            was_encrypted,
            may_be_weak: self.may_be_weak,
        }
    }

    fn volume(&self) -> Result<&Volume> {
        self.volume.as_ref().context("this boot has no state volume")
    }

    fn key(&self) -> Option<&VolumeKey> {
        self.key.as_ref().map(|(key, _)| key)
    }

    /// For a change to its mirror.
    pub fn volume_and_key(&mut self) -> Result<(&mut Volume, Option<&VolumeKey>)> {
        mirror::system()?;
        let volume = self.volume.as_mut().context("this boot has no state volume")?;
        Ok((volume, self.key.as_ref().map(|(key, _)| key)))
    }

    /// Goes as far as it can towards a mounted /var, and reports the outcome. It can be called again.
    pub async fn open(&mut self, check: Check) -> Result<()> {
        ensure!(!self.is_mounted(), "the state volume is already mounted");
        let opened = match &self.node.origin {
            Origin::Disk { disk, .. } => self.open_on(disk.clone(), check).await,
            Origin::Medium { .. } | Origin::Network(_) => self.open_in_memory().await,
        };
        self.is_held = opened.as_ref().is_err_and(|error| error.is::<OtherMachine>());
        self.outcome = match &opened {
            Ok(()) => (VolumeState::Mounted, None),
            Err(error) if self.is_held => (VolumeState::Failed, Some(error.to_string())),
            Err(error) if error.is::<Locked>() => {
                (VolumeState::Locked, Some(format!("the state volume is {error:#}")))
            }
            Err(error) => (VolumeState::Failed, Some(format!("state volume: {error:#}"))),
        };
        self.report().await;
        opened
    }

    /// Without this, whatever ran next could unseal the key. Only the owner can waive it.
    async fn end_early_boot(&mut self) -> Result<()> {
        let waived =
            self.setting() == Some(Encryption::Off) || matches!(self.key, Some((_, KeySource::Operator)));
        match self.chip.end_early_boot().await.context("cannot extend PCR 11") {
            Err(error) if waived => log::warn!("{error:#}"),
            Err(error) => {
                bail!("{error:#}; to run without the TPM, set encryption = \"off\" under [storage]")
            }
            Ok(()) => {}
        }
        Ok(())
    }

    async fn open_in_memory(&mut self) -> Result<()> {
        self.end_early_boot().await?;
        rustix::mount::mount("tmpfs", FOLDER, "tmpfs", ext4::MOUNT_FLAGS, c"mode=0755")?;
        furnish().await;
        Ok(())
    }

    async fn open_on(&mut self, disk: String, check: Check) -> Result<()> {
        let prepared = self.prepare(disk).await;
        let ended = self.end_early_boot().await;
        let seal = prepared?;
        ended?;

        let (owner, key) = (&self.node.image.trust.recovery, self.key.as_ref().map(|(key, _)| key));
        let volume = self.volume.as_mut().context("the disk is not laid out")?;
        if matches!(self.found, Found::New) {
            log::info!("making the state volume on {}", volume.disk);
            volume.format(key, seal.as_ref(), owner).await?;
            self.found = volume.examine().await?;
        }
        volume.mount(key, check).await?;
        furnish().await;
        if let Err(error) = WAS_ENCRYPTED.set(key.is_some()).await {
            log::warn!("a plain volume put in this one's place would not be noticed: {error:#}");
        }
        if let Some((_, source)) = self.key {
            let settled = self
                .settle(if source == KeySource::Seal { Existing::Working } else { Existing::Stale })
                .await;
            self.sealing_fault = settled.err().map(|error| format!("{error:#}"));
            self.read_header().await;
        }
        self.check_machine().await
    }

    async fn check_machine(&self) -> Result<()> {
        let Some(uuid) = machine::uuid() else { return Ok(()) };
        // A real TPM cannot be copied with the disk. A virtual one can.
        let is_proven =
            !machine::is_virtual() && matches!(self.key, Some((_, KeySource::Seal | KeySource::WeakSeal)));
        let check = move || Ok(identity::check(Path::new(FOLDER), uuid, is_proven)?);
        task::blocking("reading which machine this was", DISK_LIMIT, check).await
    }

    pub async fn settle_identity(&mut self, identity: Identity) -> Result<String> {
        let uuid = machine::uuid().filter(|_| self.is_held);
        let uuid = uuid.context("the node is not held as a possible clone, so nothing was changed")?;
        let settle = move || identity::settle(Path::new(FOLDER), uuid, identity);
        task::blocking("settling the node's identity", DISK_LIMIT, settle).await?;
        self.open(Check::IfUnclean).await?;
        Ok(match identity {
            Identity::Moved => "The node goes on in this machine, with the key that it had.".into(),
            Identity::New => "The node is a new one, in no cluster. Its temporary key is now its own.".into(),
        })
    }

    /// Secure Boot is taken to be on, since that can be done after an installation.
    pub async fn try_sealing(&self) -> Result<String> {
        let machine =
            Machine { secure_boot: true, may_be_weak: true, ..self.machine(WAS_ENCRYPTED.is_set().await) };
        if !rules::state(self.setting(), &Found::New, machine).map_err(anyhow::Error::msg)? {
            let why = if self.chip.present { "encryption is \"off\"" } else { "there is no TPM 2.0" };
            return Ok(format!("{why}, so /var will not be encrypted"));
        }
        let parent = seal::with_tpm(|tpm| tpm.try_sealing()).await.map_err(|error| {
            anyhow!("cannot seal a key: {error:#}; to do without, set encryption = \"off\" under [storage]")
        })?;
        Ok(format!("a trial secret was sealed and unsealed under {parent}"))
    }

    /// All that needs PCR 11 as the stub left it. Returns the seal for a volume that is yet to be made.
    async fn prepare(&mut self, disk: String) -> Result<Option<Seal>> {
        if let (None, Some(mirror)) = (&self.volume, mirror::system()?) {
            self.volume = Some(Volume::mirrored(mirror, MAPPER_NAME.into(), FOLDER.into()));
        }
        if self.volume.is_none() {
            let slot_size = ashlar_disk::slot_size(self.node.image.slot_size, self.node.args.root.size());
            let lay_out = move || {
                let disk =
                    ashlar_disk::describe(Path::new("/sys"), &disk).context("the system disk is gone")?;
                let partition = partitions::system(&disk, slot_size)?;
                Ok(Volume::new(disk, partition, MAPPER_NAME.into(), FOLDER.into()))
            };
            self.volume = Some(task::blocking("laying out the disk", DISK_LIMIT, lay_out).await?);
        }
        self.found = self.volume()?.examine().await?;
        if let (Found::Encrypted(header), None) = (&self.found, &self.key) {
            let digest = header.key_digest()?;
            match self
                .chip
                .unseal(self.seals().into_iter().filter_map(|(_, seal)| seal).collect(), digest)
                .await
            {
                Ok((key, weak)) => {
                    self.key = Some((key, if weak { KeySource::WeakSeal } else { KeySource::Seal }))
                }
                Err(error) => {
                    let cause = self.unsealing_fault.get_or_insert_with(|| format!("{error:#}"));
                    bail!(Locked(format!("{cause}; nothing is erased, and `ashlar node unlock` opens it")))
                }
            }
        }
        let was_encrypted = !matches!(self.found, Found::Encrypted(_)) && WAS_ENCRYPTED.is_set().await;
        let encrypt = rules::state(self.setting(), &self.found, self.machine(was_encrypted))
            .map_err(anyhow::Error::msg)?;
        if !matches!(self.found, Found::New) {
            return Ok(None);
        }
        self.key = None;
        if !encrypt {
            return Ok(None);
        }
        let key = VolumeKey::generate()?;
        let seal = self.first_seal(&key).await.map_err(|error| {
            anyhow!("cannot seal a key: {error:#}; to do without, set encryption = \"off\" under [storage]")
        })?;
        self.key = Some((key, KeySource::Seal));
        Ok(Some(seal))
    }

    async fn first_seal(&self, key: &VolumeKey) -> Result<Seal> {
        let boot = self.chip.measured()?;
        let seal = boot.seal(key, &boot.key, None).await?;
        if self.chip.early {
            boot.prove(&seal).await?;
        }
        Ok(seal)
    }

    fn seals(&self) -> Vec<(u32, Option<Seal>)> {
        match &self.found {
            Found::Encrypted(header) => header.tokens(Seal::TOKEN).collect(),
            Found::New | Found::Plain => Vec::new(),
        }
    }

    async fn settle(&self, existing: Existing) -> Result<()> {
        if let (Found::Encrypted(header), Some(key)) = (&self.found, self.key())
            && let Err(error) =
                self.volume()?.copy_for_owner(header, key, &self.node.image.trust.recovery).await
        {
            log::warn!("cannot store the recovery key for this image's owner: {error:#}");
        }
        if let (Some((_, KeySource::Operator)), None, false) = (&self.key, self.setting(), self.may_be_weak)
            && let Some(why) = rules::weakness(true, self.node.status.borrow().boot.secure_boot)
        {
            // Unlocking must not turn a good seal into a weak one unasked.
            bail!("{why}");
        }
        self.sealer()?.settle(existing).await
    }

    fn sealer(&self) -> Result<Resealer<'_>> {
        let key = self.key().context("the state volume is not encrypted")?;
        Ok(Resealer { volume: self.volume()?, key, boot: self.chip.measured()? })
    }

    /// Follow its use with [`Self::resealed`].
    pub fn resealer(&self) -> Result<Resealer<'_>> {
        ensure!(self.is_mounted(), "the state volume is not open; `ashlar node status` says why");
        self.sealer()
    }

    /// Takes note of an operator's change to the header, or an attempt at one.
    pub async fn resealed(&mut self, succeeded: bool) {
        self.sealing_fault.take_if(|_| succeeded);
        self.read_header().await;
        self.report().await;
    }

    async fn read_header(&mut self) {
        if let Some(volume) = &self.volume
            && let Ok(found @ Found::Encrypted(_)) = volume.examine().await
        {
            self.found = found;
        }
    }

    pub async fn unlock(&mut self, recovery: &RecoveryKey) -> Result<String> {
        ensure!(!self.is_mounted(), "the state volume is already open");
        // It fails only with a broken TPM, which is what the recovery key is for.
        let _ = self.chip.end_early_boot().await;
        self.key = Some((self.volume()?.recover_key(recovery).await?, KeySource::Operator));
        match self.open(Check::IfUnclean).await {
            Err(held) if self.is_held => return Ok(format!("The state volume is unlocked, but {held}.")),
            opened => opened?,
        }
        Ok(match &self.sealing_fault {
            None => "The state volume is open, and its key is sealed to this boot.".into(),
            Some(fault) => {
                format!("The state volume is open, but the next boot will be locked again: {fault}.")
            }
        })
    }

    pub async fn recovery_key(&self) -> Result<WrappedKey> {
        self.volume()?.recovery_key(self.key(), &self.node.image.trust.recovery).await
    }

    pub async fn erase(&mut self) -> Result<()> {
        match (&mut self.volume, &self.node.origin) {
            (Some(volume), _) => volume.erase().await,
            (None, Origin::Disk { .. }) => bail!("the disk has no state volume that could be erased"),
            (None, _) => Ok(()),
        }
    }

    pub async fn close(&mut self) -> Result<()> {
        self.key = None;
        match &mut self.volume {
            Some(volume) => volume.release().await,
            None => Ok(()),
        }
    }

    pub async fn drop_old_recovery_copies(&mut self) {
        if let Some(volume) = &mut self.volume {
            volume.drop_old_recovery_copies(&self.node).await;
        }
    }

    /// Takes away weaker seals whose time is up.
    pub async fn expire(&mut self) {
        let mut expired = self.seals();
        expired.retain(|(_, seal)| seal.as_ref().is_some_and(Seal::is_expired));
        if let Some(volume) = self.volume.as_ref().filter(|_| self.is_mounted() && !expired.is_empty()) {
            match reseal::remove(volume, expired).await {
                Ok(()) => log::info!("the weaker key slot has expired, and is removed"),
                Err(error) => log::warn!("the weaker key slot has expired: {error:#}"),
            }
            self.read_header().await;
        }
    }

    fn warnings(&self, seals: &[Seal], policy_keys: usize) -> Vec<String> {
        let Some(volume) = self.volume.as_ref().filter(|_| self.is_mounted()) else { return Vec::new() };
        let (encrypted, machine) = (self.key.is_some(), self.machine(false));
        let plain = !encrypted && self.setting() != Some(Encryption::Off);
        let possible = [
            (plain && !machine.tpm, "state is not encrypted: the machine has no TPM 2.0"),
            (
                plain && machine.tpm,
                "state is not encrypted: it was made plain, and only a reset changes that",
            ),
            (
                encrypted && !machine.secure_boot,
                "Secure Boot is off, so the seal is weak: anyone who can boot this machine can get the key",
            ),
            (
                encrypted && self.chip.measured().is_ok_and(|boot| boot.has_extras()),
                "this boot was given kernel arguments or files besides the UKI, and the seal asks for the same (PCR 12)",
            ),
            (
                seals.iter().any(|seal| seal.expires.is_some()),
                "a weaker key slot, which ignores Secure Boot, is in place until the next boot or its expiry",
            ),
            (
                self.node.config.borrow().install.mirror && volume.mirror.is_none() && !volume.becomes_mirror,
                "install.mirror is set, but this node was put on one disk; `ashlar node mirror add DISK` mirrors it",
            ),
            (policy_keys > 1, "more than one policy key opens state, until `ashlar node reseal --finish`"),
            (
                ext4::has_errors(&volume.inner_device()),
                "the file system at /var is damaged; reboot to have it checked",
            ),
        ];
        let sealing =
            self.sealing_fault.iter().map(|fault| format!("the key could not be resealed: {fault}"));
        possible
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, text)| text.into())
            .chain(sealing)
            .collect()
    }

    /// Brings the status up to date, and says on the console what is new in it.
    pub async fn report(&self) {
        let (state, mut cause) = self.outcome.clone();
        let mut usage = None;
        if self.is_mounted() {
            usage =
                task::blocking("measuring /var", DISK_LIMIT, || ext4::usage(Path::new(FOLDER))).await.ok();
            // The config may have changed since the volume was opened.
            let refusal = rules::state(self.setting(), &self.found, self.machine(false)).err();
            cause =
                refusal.filter(|_| self.volume.is_some()).map(|refusal| format!("state volume: {refusal}"));
        }
        let cause = cause.map(|cause| printable(&cause).into_owned());
        let seals: Vec<_> = self.seals().into_iter().filter_map(|(_, seal)| seal).collect();
        let mut policy_keys: Vec<_> =
            seals.iter().map(|seal| printable(&seal.policy_key).into_owned()).collect();
        policy_keys.sort();
        policy_keys.dedup();

        let before = self.node.status.borrow().storage.clone();
        let mut warnings = self.warnings(&seals, policy_keys.len());
        let volumes = before.disks.values().map(|disk| (disk.mount.as_path(), disk.usage));
        warnings.extend(
            volumes.chain([(Path::new(FOLDER), usage)]).filter_map(|(at, usage)| fullness(at, usage?)),
        );
        warnings
            .iter()
            .filter(|warning| !before.warnings.contains(warning))
            .for_each(|new| log::warn!("{new}"));
        self.node.update(|status| {
            let storage = &mut status.storage;
            (storage.state, storage.cause, storage.usage) = (state, cause.clone(), usage);
            (storage.warnings, storage.policy_keys) = (warnings, policy_keys);
            storage.encrypted = matches!(self.found, Found::Encrypted(_));
            storage.in_memory = !matches!(self.node.origin, Origin::Disk { .. });
            storage.weak_slot_expires = seals.iter().filter_map(|seal| seal.expires).max();
        });
        match cause {
            Some(cause) => self.node.fail("storage", &cause),
            None => self.node.recover("storage"),
        }
    }
}

fn fullness(folder: &Path, usage: Usage) -> Option<String> {
    let lacking = match usage.full? {
        Shortage::Blocks => "space",
        Shortage::Inodes => "inodes",
    };
    Some(format!("{} is full: it has run out of {lacking}", folder.display()))
}

/// Makes what programs expect of /var. A full volume is no reason not to boot.
async fn furnish() {
    let make = || {
        fs::create_dir_all("/var/lib")?;
        fs::create_dir_all("/var/log")?;
        if fs::symlink_metadata("/var/run").is_err() {
            symlink("../run", "/var/run")?;
        }
        fs::create_dir_all("/var/tmp")?;
        if fs::symlink_metadata("/var/tmp")
            .is_ok_and(|tmp| tmp.is_dir() && tmp.permissions().mode() & 0o7777 != 0o1777)
        {
            fs::set_permissions("/var/tmp", PermissionsExt::from_mode(0o1777))?;
        }
        Ok(())
    };
    if let Err(error) = task::blocking("making folders in /var", DISK_LIMIT, make).await {
        log::warn!("cannot make the usual folders in /var: {error:#}");
    }
}
