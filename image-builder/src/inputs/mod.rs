//! From a checked manifest to the [`Contents`] of an image.
//!
//! ```text
//! fetch: lock and cache ─→ whole: Debian packages ─→ take: each layer's files
//!     ─→ setup: what package scripts would make ─→ libraries ─→ kernel: drivers ─→ containers
//! ```
//!
//! The result depends only on the manifest, the lock, the local files' bytes and execute bits, the public
//! keys and the guest programs.

pub(crate) mod archive;
pub(crate) mod cache;
mod debian;
mod elf;
pub(crate) mod fetch;
mod images;
mod kernel;
mod leaks;
mod libraries;
pub(crate) mod lock;
mod programs;
pub(crate) mod root;
mod setup;
mod shim;
mod suppliers;
pub(crate) mod take;
mod versions;
mod whole;

use anyhow::Result;
use ashlar_formats::cmdline::BootMode;
use ashlar_formats::image::{self, INFO_PATH, ImageInfo, ROLE_MANAGER_PATH, Trust};
use ashlar_formats::launch::{DEBUG_FOLDER, DEBUG_LAYER};

pub use self::cache::Cache;
pub use self::fetch::{Fetcher, Mirrors, NoMirror};
use self::kernel::Kernel;
pub use self::kernel::debian_release;
pub use self::lock::Lock;
use self::root::{Origin, Rank, Root};
use self::suppliers::{Supplier, Suppliers};
use crate::contents::{Contents, Format, PACKAGES_PATH, Package};
use crate::manifest::Plan;
use crate::progress::Progress;
use crate::tree::Entry;

/// The static programs that run on a node. They are part of the calling program, and change only with it.
#[derive(Clone, Copy)]
pub struct Guest {
    pub init: &'static [u8],
    pub role_manager: &'static [u8],
}

/// Everything that [`Contents`] is made from. The cache must hold what the lock names.
pub struct Inputs<'a> {
    pub plan: &'a Plan,
    pub lock: &'a Lock,
    pub cache: &'a Cache,
    pub guest: Guest,
    pub trust: Trust,
    pub epoch: u64,
}

impl Inputs<'_> {
    /// Also gives the packages that anything was taken from.
    pub fn gather(&self, formats: &[Format], progress: &dyn Progress) -> Result<(Contents, Vec<Package>)> {
        progress.step("Choosing files", None);
        let Self { plan, lock, cache, guest, .. } = *self;
        versions::check(plan, lock)?;
        let suppliers = Suppliers::open(plan, lock, cache)?;
        let mut root = Root::new()?;
        if plan.manifest.includes(DEBUG_LAYER) {
            root.put_own(DEBUG_FOLDER, Entry::new(crate::tree::Kind::Dir, 0o700))?;
        }
        let installed = whole::add(&mut root, plan, lock, &suppliers)?;
        take::layers(&mut root, plan, &suppliers, progress)?;
        setup::run(&mut root, &installed)?;
        libraries::add(&mut root, plan, &suppliers)?;
        setup::loader::add_cache(&mut root)?;
        programs::check_services(&root, plan)?;
        programs::check_whole(&root, &installed, progress)?;

        shim::add(&mut root, plan, &suppliers)?;
        let mut kernel = Kernel::open(plan, lock, &suppliers, cache, progress)?;
        kernel.add_to_root(&mut root, progress)?;
        let microcode = kernel.microcode()?;
        let mut initramfs = |mode| kernel.initramfs(mode, guest.init, &root);
        let installs = formats.contains(&Format::Installer) || formats.contains(&Format::Iso);
        let installer_initramfs = installs.then(|| initramfs(BootMode::Installer)).transpose()?;
        let netboot_initramfs =
            formats.contains(&Format::Netboot).then(|| initramfs(BootMode::Netboot)).transpose()?;
        let initramfs = initramfs(BootMode::Disk)?;

        let sizes = root.bytes_by_supplier();
        let describe = |supplier: &Supplier| Package {
            bytes: sizes.get(supplier.package.sha256.as_str()).copied().unwrap_or(0),
            reason: supplier.reason().unwrap_or("for the kernel or the boot loader").into(),
            ..supplier.package.clone()
        };
        let mut packages: Vec<_> = suppliers.iter().filter(|it| it.is_used()).map(describe).collect();
        setup::dpkg_status::add(&mut root, &suppliers)?;

        let mut info = self.info();
        packages.extend(crate::containers::add(&mut root, &mut info.roles, (plan, lock, cache), progress)?);
        let fallback = Origin { rank: Rank::Fallback, ..Origin::ASHLAR };
        root.put("/etc/os-release", Entry::bytes(os_release(&info).into_bytes(), 0o644), &fallback)?;
        root.put_own(ROLE_MANAGER_PATH, Entry::bytes(guest.role_manager, 0o755))?;
        if plan.manifest.includes(ashlar_formats::kubernetes::LAYER) {
            images::add(&mut root, plan, guest.role_manager)?;
        }
        root.put_own(INFO_PATH, Entry::bytes(serde_json::to_vec(&info)?, 0o644))?;
        root.put_own(PACKAGES_PATH, Entry::bytes(serde_json::to_vec(&packages)?, 0o644))?;
        leaks::check(&root, plan)?;

        let manifest = &plan.manifest;
        let contents = Contents {
            info,
            root: root.tree,
            initramfs,
            installer_initramfs,
            netboot_initramfs,
            microcode,
            kernel: kernel.image,
            kernel_release: kernel.release,
            stub: kernel.stub,
            loader: kernel.loader,
            cmdline: kernel.cmdline,
            compression: manifest.disk.compression,
            sector_size: manifest.disk.sector_size,
            secure_boot: manifest.secure_boot.clone(),
        };
        Ok((contents, packages))
    }

    fn info(&self) -> ImageInfo {
        let manifest = &self.plan.manifest;
        ImageInfo {
            format: image::FORMAT,
            name: manifest.name.clone(),
            version: manifest.version.clone(),
            epoch: self.epoch,
            layers: manifest.include.clone(),
            kubernetes: versions::kubernetes(self.plan, self.lock),
            etcd: versions::etcd(self.plan, self.lock),
            trust: self.trust.clone(),
            slot_size: manifest.disk.slot_size.map(|size| size.0),
            load_modules: manifest.kernel.load.clone(),
            roles: self.plan.layers.iter().flat_map(|(layer, _)| layer.roles.clone()).collect(),
            node: manifest.node.clone(),
        }
    }
}

/// The checks on a name and a version leave nothing that would need quoting here.
fn os_release(ImageInfo { name, version, .. }: &ImageInfo) -> String {
    format!(
        "NAME=Ashlar\nID=ashlar\nID_LIKE=debian\nVERSION_ID={}\nPRETTY_NAME=\"{name} {version}\"\n\
         IMAGE_ID={name}\nIMAGE_VERSION=\"{version}\"\n",
        debian_release()
    )
}
