//! The kernel, the boot loader, and the drivers and firmware for the root and each initramfs.
//!
//! Which packages and drivers those are is data, in the repository's `kernel/` folder.

mod kmod_index;
mod microcode;
mod modules;
mod options;
mod source;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result, bail};
use ashlar_formats::cmdline::BootMode;
use ashlar_formats::modules::{BOOT_FILE, MODULES_DIR};
use globset::Glob;
use serde::Deserialize;

use self::modules::{Catalog, Names, Store};
use super::cache::Cache;
use super::lock::Lock;
use super::root::{Origin, Rank, Root};
use super::suppliers::{Supplier, Suppliers};
use super::take::local_source;
use crate::manifest::{Hardware, Place, Plan, choices, nearest, placed};
use crate::progress::Progress;
use crate::tree::{Entry, Kind, Tree};

const FIRMWARE_DIR: &str = "/usr/lib/firmware";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Boot {
    suite: String,
    release: String,
    components: Vec<String>,
    kernel: String,
    source: String,
    loader_package: String,
    loader: String,
    stub: String,
    microcode: Vec<String>,
    cmdline: Vec<String>,
    essential: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Drivers {
    firmware: Vec<String>,
    always: Vec<String>,
    disk: Vec<String>,
    installer: Vec<String>,
    netboot: Vec<String>,
    root: Vec<String>,
    unpacked: Vec<String>,
}

static BOOT: LazyLock<Boot> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../kernel/boot.toml")).expect("every build reads it")
});
static DRIVERS: LazyLock<[Drivers; 3]> = LazyLock::new(|| {
    [
        include_str!("../../../../kernel/vm.toml"),
        include_str!("../../../../kernel/generic.toml"),
        include_str!("../../../../kernel/kubernetes.toml"),
    ]
    .map(|text| toml::from_str(text).expect("every build reads it"))
});

fn drivers(plan: &Plan) -> impl Iterator<Item = &'static Drivers> + use<> {
    let manifest = &plan.manifest;
    let wanted = [
        true,
        manifest.kernel.hardware == Hardware::Generic,
        manifest.includes(ashlar_formats::kubernetes::LAYER),
    ];
    DRIVERS.iter().zip(wanted).filter_map(|(set, is_wanted)| is_wanted.then_some(set))
}

fn microcode_debs(plan: &Plan) -> &'static [String] {
    let settings = &plan.manifest.kernel;
    if settings.microcode.unwrap_or(settings.hardware == Hardware::Generic) { &BOOT.microcode } else { &[] }
}

/// Linux uses only the first serial port that is named, so the manifest's takes the place of ours.
fn cmdline(added: &[String]) -> Vec<String> {
    let is_serial =
        |word: &String| ["console=ttyS", "console=uart"].iter().any(|start| word.starts_with(start));
    let usual = BOOT.cmdline.iter().filter(|word| !(is_serial(word) && added.iter().any(is_serial)));
    usual.chain(added).cloned().collect()
}

/// Debian's suite, and its components.
pub fn archive() -> (&'static str, &'static [String]) {
    (&BOOT.suite, &BOOT.components)
}

/// The number of that suite, such as "13".
pub fn debian_release() -> &'static str {
    &BOOT.release
}

/// The Debian packages that this part of the image comes from.
pub fn debs(plan: &Plan) -> Vec<(String, Place)> {
    let (settings, place) = (&plan.manifest.kernel, plan.source.at("kernel"));
    let stock = drivers(plan).flat_map(|set| &set.firmware).chain(microcode_debs(plan));
    let mut debs: Vec<_> =
        stock.chain([&BOOT.loader_package]).map(|name| (name.clone(), place.clone())).collect();
    debs.extend(placed(&settings.firmware, place.key("firmware")).map(|(name, place)| (name.clone(), place)));
    debs.extend(super::shim::debs(plan));
    if settings.source {
        debs.push((BOOT.source.clone(), place.key("source")));
    } else if settings.image.is_none() {
        debs.push((settings.deb.as_ref().unwrap_or(&BOOT.kernel).clone(), place.key("deb")));
    }
    debs
}

pub struct Kernel<'a> {
    pub image: PathBuf,
    pub release: String,
    pub loader: PathBuf,
    pub stub: PathBuf,
    pub cmdline: Vec<String>,
    plan: &'a Plan,
    suppliers: &'a Suppliers,
    catalog: Catalog<'a>,
    firmware: Vec<&'a Supplier>,
}

impl<'a> Kernel<'a> {
    pub fn open(
        plan: &'a Plan,
        lock: &Lock,
        suppliers: &'a Suppliers,
        cache: &'a Cache,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let (settings, place) = (&plan.manifest.kernel, plan.source.at("kernel"));
        let (image, store) = match &settings.image {
            Some(image) => {
                let own = |path, key| local_source(&plan.dir, path, &place.key(key)).map(|(path, _)| path);
                let modules =
                    settings.modules_dir.as_deref().map(|dir| own(dir, "modules_dir")).transpose()?;
                (own(image, "image")?, Store::Folder(modules.unwrap_or_default()))
            }
            None if settings.source => {
                let built = source::kernel(plan, suppliers.deb(&BOOT.source)?, cache, progress)?;
                (
                    built.file(source::IMAGE)?.0,
                    Store::BuiltIn(String::from_utf8(built.read(source::BUILTIN)?)?),
                )
            }
            None => {
                // The name is usually that of an empty package, which depends on the real one.
                let name = settings.deb.as_ref().unwrap_or(&BOOT.kernel);
                let found = lock.debs_for([name.as_str()]).into_keys().find_map(|name| {
                    let package = suppliers.deb(&name).ok()?;
                    Some((
                        package,
                        package.listing().under("/boot").find(|it| it.0.starts_with("/boot/vmlinuz"))?.0,
                    ))
                });
                let help = "name one such as \"linux-image-rt-amd64\"";
                let (package, path) =
                    found.ok_or_else(|| place.key("deb").refuse(format!("{name} holds no kernel"), help))?;
                (package.files().file(path)?.0, Store::Package(package))
            }
        };
        let help = "give arch/x86/boot/bzImage, built with CONFIG_EFI_STUB";
        let release = release_of(&image).ok_or_else(|| {
            place.key("image").refuse("this is not an x86 kernel that UEFI can start", help)
        })?;
        let loader = suppliers.deb(&BOOT.loader_package)?.files();
        let firmware = settings.firmware.iter().chain(drivers(plan).flat_map(|set| &set.firmware));
        Ok(Self {
            image,
            loader: loader.file(&BOOT.loader)?.0,
            stub: loader.file(&BOOT.stub)?.0,
            cmdline: cmdline(&settings.cmdline),
            catalog: Catalog::new(store, &release, cache)?,
            firmware: firmware.map(|name| suppliers.deb(name)).collect::<Result<_>>()?,
            release,
            plan,
            suppliers,
        })
    }

    pub fn microcode(&self) -> Result<Option<Tree>> {
        let packages = microcode_debs(self.plan).iter().map(|name| self.suppliers.deb(name));
        let packages: Vec<_> = packages.collect::<Result<_>>()?;
        (!packages.is_empty()).then(|| microcode::gather(&packages)).transpose()
    }

    /// Another kernel than the usual one may well lack some of these.
    fn stock(&self, lists: fn(&Drivers) -> Vec<&Vec<String>>) -> Names {
        let mut names = Names::new();
        for list in drivers(self.plan).flat_map(lists) {
            let select = |wanted: &str| self.catalog.select(wanted).unwrap_or_default();
            let left_out: Names =
                list.iter().filter_map(|it| it.strip_prefix('!')).flat_map(select).collect();
            let wanted = list.iter().filter(|it| !it.starts_with('!')).flat_map(|it| select(it));
            names.extend(wanted.filter(|name| !left_out.contains(name)));
        }
        names
    }

    /// What the initramfs for `mode` is to hold, without the dependencies.
    fn boot_modules(&self, mode: BootMode) -> Result<Names> {
        let stock = self.stock(match mode {
            BootMode::Disk => |set| vec![&set.always, &set.disk],
            BootMode::Installer => |set| vec![&set.always, &set.disk, &set.installer],
            BootMode::Netboot => |set| vec![&set.always, &set.netboot],
        });
        Ok(&stock | &self.added("boot_modules", &self.plan.manifest.kernel.boot_modules)?)
    }

    fn added(&self, key: &str, list: &[String]) -> Result<Names> {
        let mut names = Names::new();
        for (wanted, place) in placed(list, self.plan.source.at("kernel").key(key)) {
            let Some(found) = self.catalog.select(wanted) else {
                let built_in = || "turn its option on, in a file that config names".into();
                let help = nearest(wanted, self.catalog.names()).map(|near| choices(near, &[near]));
                let help = help.or(self.plan.manifest.kernel.source.then(built_in));
                let help =
                    help.unwrap_or("give a name as lsmod shows it, or a path such as \"fs/xfs\"".into());
                bail!(place.refuse(format!("kernel {} has no module {wanted}", self.release), help));
            };
            names.extend(found);
        }
        Ok(names)
    }

    pub fn add_to_root(&mut self, root: &mut Root<'a>, progress: &dyn Progress) -> Result<()> {
        let (settings, place) = (&self.plan.manifest.kernel, self.plan.source.at("kernel"));
        let lacks = |name: &&String| self.catalog.is_complete() && self.catalog.select(name).is_none();
        if let Some(name) = BOOT.essential.iter().find(lacks) {
            bail!(place.refuse(format!("kernel {} lacks {name}", self.release), "no image boots without it"));
        }
        let all_lists: fn(&Drivers) -> Vec<&Vec<String>> =
            |set| vec![&set.always, &set.disk, &set.installer, &set.netboot, &set.root];
        if settings.deb.is_none() && settings.image.is_none() && !settings.source {
            let wanted = drivers(self.plan).flat_map(all_lists).flatten().filter(|it| !it.starts_with('!'));
            for name in wanted.filter(lacks) {
                progress.warn(&format!("Debian's kernel {} no longer has the driver {name}", self.release));
            }
        }

        let mut added = self.added("modules", &settings.modules)?;
        added.extend(self.added("boot_modules", &settings.boot_modules)?);
        added.extend(self.added("load", &settings.load)?);
        // These are in the kernel before the root is, so its copies are hardly ever read.
        let early = self.catalog.closure(self.stock(|set| vec![&set.always, &set.disk]))?;
        let names = self.install(root, &self.stock(all_lists) | &added, &early)?;
        let foreign = |name: &String| self.catalog.built_for(name).filter(|release| *release != self.release);
        if let Some(other) = names.iter().find_map(foreign) {
            let message = format!("these modules are for kernel {other}, and the image is {}", self.release);
            bail!(place.key("modules_dir").refuse(message, "give both from the same build"));
        }
        if self.plan.manifest.includes(ashlar_formats::kubernetes::LAYER) {
            kmod_index::add(root, &format!("{MODULES_DIR}/{}", self.release))?;
        }
        let at_boot = self.catalog.closure(self.boot_modules(BootMode::Disk)?)?;
        let list: String = at_boot.into_iter().map(|name| name + "\n").collect();
        let path = format!("{MODULES_DIR}/{}/{BOOT_FILE}", self.release);
        root.put_own(&path, Entry::bytes(list.into_bytes(), 0o644))?;
        for name in &added {
            let files = self.catalog.firmware(name);
            let is_there = |file: &&str| root.find(&format!("{FIRMWARE_DIR}/{file}")).is_some();
            if let Some(file) = files.first().filter(|_| !files.iter().any(is_there)) {
                let cure = "if the device needs it, name its package in [kernel] firmware";
                progress.warn(&format!("the module {name} may ask for firmware, such as {file}; {cure}"));
            }
        }
        Ok(())
    }

    /// Firmware that the user put in `root` is used here as well.
    pub fn initramfs(&mut self, mode: BootMode, init: &'static [u8], root: &Root<'a>) -> Result<Tree> {
        let (wanted, mut initramfs) = (self.boot_modules(mode)?, Root::initramfs(init)?);
        if mode == BootMode::Netboot {
            let network = serde_json::to_vec(&self.plan.manifest.node.network)?;
            initramfs.put_own(ashlar_formats::netboot::MANIFEST_NETWORK, Entry::bytes(network, 0o644))?;
        }
        for name in self.install(&mut initramfs, wanted, &Names::new())? {
            for path in self.catalog.firmware(&name).iter().map(|file| format!("{FIRMWARE_DIR}/{file}")) {
                if let Some((_, entry)) = root.find(&path) {
                    initramfs.tree.insert(&path, entry.clone())?;
                }
            }
        }
        Ok(initramfs.tree)
    }

    /// Gives `names` with all that they need.
    fn install(&mut self, root: &mut Root<'a>, names: Names, keep_packed: &Names) -> Result<Names> {
        let names = self.catalog.closure(names)?;
        let unpacked = self.catalog.closure(self.stock(|set| vec![&set.unpacked]))?;
        self.catalog.install(root, &names, &(&unpacked - keep_packed))?;
        for file in names.iter().flat_map(|name| self.catalog.firmware(name)) {
            let wanted = format!("{FIRMWARE_DIR}/{file}");
            let glob =
                Glob::new(&wanted).ok().filter(|_| file.contains('*')).map(|glob| glob.compile_matcher());
            for package in &self.firmware {
                let files = package.listing();
                let paths: Vec<&str> = match &glob {
                    Some(glob) => {
                        files.under(FIRMWARE_DIR).map(|it| it.0).filter(|it| glob.is_match(it)).collect()
                    }
                    None => vec![&wanted],
                };
                let is_file =
                    |path: &&str| files.resolve(path).is_some_and(|real| !files.items[&real].is_dir());
                for path in paths.into_iter().filter(is_file) {
                    let entry = Entry::new(Kind::File(package.files().content(path)?), 0o644);
                    let origin = Origin { rank: Rank::Fallback, place: None, supplier: Some(package) };
                    root.put(path, entry, &origin)
                        .with_context(|| format!("cannot add the firmware {file}"))?;
                }
            }
        }
        Ok(names)
    }
}

/// From the boot protocol's header, which points to the text that `uname -r` begins with.
fn release_of(image: &Path) -> Option<String> {
    let mut start = Vec::new();
    File::open(image).ok()?.take(0x11000).read_to_end(&mut start).ok()?;
    if !start.starts_with(b"MZ") || start.get(0x202..0x206)? != b"HdrS" {
        return None;
    }
    let at = 0x200 + usize::from(u16::from_le_bytes(*start.get(0x20e..)?.first_chunk()?));
    let release = str::from_utf8(start.get(at..)?.split(|b| b" \0".contains(b)).next()?).ok()?;
    (release.starts_with(|c: char| c.is_ascii_digit()) && !release.contains('/')).then(|| release.into())
}
