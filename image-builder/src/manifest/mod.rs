//! The manifest, `ashlar.toml`, and the layers that it includes.
//!
//! A [`Plan`] exists only for a manifest that passed every check that needs no download. The comments on
//! fields are also the JSON Schema's descriptions.

mod check;
mod replace;
mod source;
mod support;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use ashlar_formats::node_config::{NodeConfig, TIMEZONES_LAYER};
use ashlar_formats::service::Role;
use ashlar_formats::units::ByteSize;
use ashlar_formats::{cluster, firewall, kubernetes, network};
use schemars::JsonSchema;
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer};

pub use self::check::{is_package_name, node_config as check_node_config};
pub use self::source::{Error, Place, Source, choices, nearest};
use crate::containers;
use crate::contents::{Compression, SecureBoot};

pub const FILE: &str = "ashlar.toml";

const BASE: &str = "base";
const LAYERS: [(&str, &str); 10] = [
    (BASE, include_str!("../../../rootfs/base.toml")),
    (TIMEZONES_LAYER, include_str!("../../../rootfs/timezones.toml")),
    ("jobs", include_str!("../../../rootfs/jobs.toml")),
    (ashlar_formats::launch::DEBUG_LAYER, include_str!("../../../rootfs/debug.toml")),
    (firewall::LAYER, include_str!("../../../rootfs/firewall.toml")),
    (network::BRIDGE_LAYER, include_str!("../../../rootfs/bridge.toml")),
    (network::WIREGUARD_LAYER, include_str!("../../../rootfs/wireguard.toml")),
    ("cluster", include_str!("../../../rootfs/cluster.toml")),
    (kubernetes::LAYER, include_str!("../../../rootfs/kubernetes.toml")),
    (kubernetes::GVISOR_LAYER, include_str!("../../../rootfs/gvisor.toml")),
];

/// The names that `include` takes.
pub fn layer_names() -> [&'static str; LAYERS.len()] {
    LAYERS.map(|(name, _)| name)
}

/// Describes an Ashlar image.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    /// Names the output files. Lower-case letters, digits, '-' and '_'.
    pub name: String,
    /// Such as "1.4.0". Letters, digits and . _ + ~ -
    pub version: String,
    /// Layers to add to the base one, such as "jobs".
    #[serde(default)]
    pub include: Vec<String>,
    #[serde(default)]
    pub kernel: Kernel,
    #[serde(default)]
    pub debian: Debian,
    #[serde(default)]
    pub disk: Disk,
    #[serde(default)]
    pub secure_boot: SecureBoot,
    #[serde(default)]
    pub packages: Vec<Package>,
    #[serde(default)]
    pub files: Vec<Files>,
    #[serde(default)]
    pub links: Vec<Links>,
    /// Container images that every Kubernetes worker has without pulling them.
    #[serde(default)]
    pub images: Vec<Image>,
    #[serde(default)]
    pub roles: BTreeMap<String, Role>,
    /// What a node does until it is given a config of its own.
    #[serde(default)]
    pub node: NodeConfig,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Kernel {
    pub hardware: Hardware,
    /// More modules for the root: names, or patterns such as "drivers/net/can/**".
    pub modules: Vec<String>,
    /// More modules that are needed to reach the root. They go into every initramfs as well.
    pub boot_modules: Vec<String>,
    /// Modules to add and to load at every boot, whether or not a device asks for them.
    pub load: Vec<String>,
    /// More Debian packages to take the modules' firmware from.
    pub firmware: Vec<String>,
    /// Whether to update the CPU's microcode at boot. By default only on "generic" hardware.
    pub microcode: Option<bool>,
    /// More words for the kernel's command line.
    pub cmdline: Vec<String>,
    /// Another of Debian's kernels, such as "linux-image-rt-amd64".
    pub deb: Option<String>,
    /// Compile a small kernel for virtio machines from Debian's source, instead of taking Debian's build.
    pub source: bool,
    /// Files of more options for that kernel, in the syntax of its `.config`. Later ones win.
    pub config: Vec<PathBuf>,
    /// A kernel of your own: a bzImage with the EFI stub.
    pub image: Option<PathBuf>,
    /// Its modules: the folder lib/modules/RELEASE that `make modules_install` wrote.
    pub modules_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Hardware {
    /// Common servers, PCs and hypervisors.
    #[default]
    Generic,
    /// Only virtio devices.
    Vm,
}

/// Where Debian's packages come from. By default, where this machine's apt gets them.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Debian {
    /// The URL of a Debian mirror.
    pub mirror: Option<String>,
    /// The URL of a mirror of the security archive, or "none".
    pub security_mirror: Option<String>,
    /// The URL of a snapshot of Debian's archive, for locked packages that the mirror has dropped.
    pub snapshot_mirror: Option<String>,
    /// The same for the security archive.
    pub snapshot_security_mirror: Option<String>,
    /// The keys that the mirrors' indexes must be signed with. By default those of the Debian release.
    pub keyring: Option<PathBuf>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Disk {
    /// The size of each of the two root slots. By default the larger of 2 GiB and twice the root.
    pub slot_size: Option<ByteSize>,
    /// The logical sector size of the disk that the image is written to: 512 or 4096.
    pub sector_size: u32,
    pub compression: Compression,
}

impl Default for Disk {
    fn default() -> Self {
        Self { slot_size: None, sector_size: 512, compression: Compression::default() }
    }
}

/// Files from a download. Give one of `deb`, `conda` and `url`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Package {
    /// The name of a Debian package.
    pub deb: Option<String>,
    /// A conda-forge package, such as "jq" or "kubernetes-client=1.34". Its files count as lying under /usr.
    pub conda: Option<String>,
    /// A file to put at `to`, or a tar archive or .deb to `take` from.
    pub url: Option<String>,
    /// The hash of what `url` gives.
    pub sha256: Option<String>,
    /// With `deb`: take the whole package and its dependencies, and set them up without running their scripts.
    pub whole: bool,
    /// With `whole`: dependencies to leave out, such as "libllvm19".
    pub without: Vec<String>,
    /// Files, folders or patterns, with the libraries that they need. With neither these nor `whole`, the
    /// package only supplies libraries to other programs.
    pub take: Vec<String>,
    /// With `take`, a folder to put those in instead of their own. Without, the path for the file at `url`.
    pub to: Option<String>,
    pub mode: Option<Mode>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    /// File capabilities, such as "net_raw".
    pub capabilities: Vec<String>,
}

/// Files from this machine. Give one of `from` and `text`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Files {
    /// A file or a folder, relative to the manifest.
    pub from: Option<PathBuf>,
    /// The contents of a file.
    pub text: Option<String>,
    /// Its path in the image. A single file keeps its own name if this ends in '/'.
    pub to: String,
    pub mode: Option<Mode>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    /// File capabilities, such as "net_raw".
    #[serde(default)]
    pub capabilities: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Image {
    /// An OCI archive, or one from `docker save`, relative to the manifest.
    pub from: PathBuf,
}

/// Symbolic links to one target.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Links {
    /// What the links point to.
    pub target: String,
    /// The folder that they are made in.
    pub folder: String,
    pub names: Vec<String>,
}

/// Permission bits for files, in octal, such as "0755".
#[derive(Clone, Copy, Debug, PartialEq, Eq, JsonSchema)]
#[schemars(with = "ModeSchema")]
pub struct Mode {
    pub bits: u16,
    /// TOML does not say which base a number was written in, so the check looks at the text.
    was_number: bool,
}

#[derive(JsonSchema)]
#[schemars(untagged, rename = "Mode")]
#[expect(dead_code, reason = "only its schema is used")]
enum ModeSchema {
    Text(String),
    Number(u16),
}

impl<'de> Deserialize<'de> for Mode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = toml::Value::deserialize(deserializer)?;
        let bits = match &value {
            toml::Value::Integer(number) => u16::try_from(*number).ok(),
            toml::Value::String(text) => u16::from_str_radix(text.trim().trim_start_matches("0o"), 8)
                .ok()
                .filter(|bits| *bits <= 0o7777),
            _ => None,
        };
        let mode = bits.map(|bits| Self { bits, was_number: value.is_integer() });
        mode.ok_or_else(|| de::Error::custom("write the mode in octal and in quotes, such as \"0644\""))
    }
}

/// What one file adds to the root. A file in `rootfs/` holds just these keys.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Layer {
    /// Added to the manifest's `kernel.modules`.
    pub modules: Vec<String>,
    pub packages: Vec<Package>,
    pub files: Vec<Files>,
    pub links: Vec<Links>,
    pub roles: BTreeMap<String, Role>,
}

impl Manifest {
    pub fn includes(&self, layer: &str) -> bool {
        self.include.iter().any(|included| included == layer)
    }
}

/// A service that runs a container image.
pub struct ContainerUse<'a> {
    pub role: &'a str,
    pub service: &'a str,
    pub source: containers::Source,
    pub place: Place,
}

/// A checked manifest, with its layers.
#[derive(Debug)]
pub struct Plan {
    /// The folder that relative paths begin at.
    pub dir: PathBuf,
    /// Its packages, files, links and roles have moved to the last of `layers`, and `include` begins with base.
    pub manifest: Manifest,
    pub source: Source,
    /// Each may replace files of those before it.
    pub layers: Vec<(Layer, Source)>,
}

impl Plan {
    pub fn load(dir: &Path) -> Result<Self> {
        let path = dir.join(FILE);
        ensure!(
            path.symlink_metadata().is_ok(),
            "there is no {FILE} in {}; name the project's folder with -C, or make one with `ashlar new DIR`",
            std::path::absolute(dir).as_deref().unwrap_or(dir).display()
        );
        let (manifest, source) = Source::read(&path)?;
        Ok(Self::new(dir, manifest, source)?)
    }

    pub fn parse(dir: &Path, text: &str) -> Result<Self, Error> {
        let (manifest, source) = Source::parse(FILE, text)?;
        Self::new(dir, manifest, source)
    }

    fn new(dir: &Path, mut manifest: Manifest, source: Source) -> Result<Self, Error> {
        check::settings(&mut manifest, &source)?;
        let wanted = |name: &str| {
            name == BASE
                || manifest.includes(name)
                || manifest.node.layers().contains(&name)
                || name == cluster::LAYER && manifest.includes(kubernetes::LAYER)
        };
        let included: Vec<_> = LAYERS.into_iter().filter(|(name, _)| wanted(name)).collect();
        manifest.include = included.iter().map(|(name, _)| (*name).into()).collect();

        let parsed = included.iter().map(|(name, text)| Source::parse(&format!("rootfs/{name}.toml"), text));
        let mut layers = parsed.collect::<Result<Vec<(Layer, Source)>, _>>()?;
        let mut own = Layer {
            modules: support::modules_for(&manifest.packages)?,
            packages: std::mem::take(&mut manifest.packages),
            files: std::mem::take(&mut manifest.files),
            links: std::mem::take(&mut manifest.links),
            roles: std::mem::take(&mut manifest.roles),
        };
        check::contents(&mut own, &source)?;
        for (layer, source) in &mut layers {
            check::contents(layer, source)?;
            layer.packages.retain(|stock| !own.replaces(stock));
        }
        layers.push((own, source.clone()));
        check::roles(&layers, dir)?;
        support::add_modules(&mut manifest.kernel, &layers);

        let plan = Self { dir: dir.into(), manifest, source, layers };
        check::default_node(&plan.manifest.node, &plan.role_names(), &plan.source.at("node"))?;
        plan.check_service_settings(&plan.manifest.node, &plan.source.at("node"))?;
        plan.check_support(&plan.manifest.node)
            .map_err(|error| plan.source.at(&format!("node.{}", error.key)).error(&error))?;
        Ok(plan)
    }

    fn check_service_settings(&self, config: &NodeConfig, place: &Place) -> Result<(), Error> {
        let roles = self.layers.iter().flat_map(|(layer, _)| layer.roles.values());
        let services: Vec<_> = roles.flat_map(|role| role.services.keys()).map(String::as_str).collect();
        let at = |key: &str| key.split('.').fold(place.clone(), |place, key| place.key(key));
        config.check_services(&services).map_err(|error| at(&error.key).error(&error))
    }

    /// Those of every layer.
    pub fn role_names(&self) -> Vec<&str> {
        self.layers.iter().flat_map(|(layer, _)| layer.roles.keys()).map(String::as_str).collect()
    }

    /// What to call one of `layers` in a sentence.
    pub fn layer_name(&self, index: usize) -> String {
        self.manifest.include.get(index).map_or("the manifest".into(), |name| format!("the {name} layer"))
    }

    pub fn containers(&self) -> Vec<ContainerUse<'_>> {
        let mut found = Vec::new();
        for (layer, file) in &self.layers {
            for (role, services) in layer.roles.iter().map(|(name, role)| (name, &role.services)) {
                for (service, spec) in services {
                    if let Some(Ok(source)) = spec.image.as_deref().map(str::parse) {
                        let place = file.at("roles").key(role).key("services").key(service).key("image");
                        found.push(ContainerUse { role, service, source, place });
                    }
                }
            }
        }
        found
    }

    pub fn packages(&self) -> impl Iterator<Item = (&Package, Place)> {
        self.layers.iter().flat_map(|(layer, source)| placed(&layer.packages, source.at("packages")))
    }
}

/// Each item of a list, with its place.
pub fn placed<T>(items: &[T], list: Place) -> impl Iterator<Item = (&T, Place)> {
    items.iter().enumerate().map(move |(index, item)| (item, list.key(index)))
}

/// Reads any TOML file that users type, with errors that point at the line.
pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    Ok(Source::read(path)?.0)
}

/// Reads and checks a node.toml for a plan's image.
///
/// Of several files, each lies on top of those before it: tables are merged, and any other value is replaced. Also
/// gives the merged keys as they were written.
pub fn read_node_config(paths: &[PathBuf], plan: &Plan) -> Result<(NodeConfig, toml::Table)> {
    let mut table = toml::Table::new();
    for path in paths {
        overlay(&mut table, read_toml(path)?);
    }
    let (config, source) = match paths {
        [path] => Source::read(path)?,
        _ => {
            let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
            Source::parse(&format!("{} (merged)", names.join(" + ")), &toml::to_string(&table)?)?
        }
    };
    check_node_config(&config, &plan.role_names(), &source.at(""))?;
    plan.check_service_settings(&config, &source.at(""))?;
    Ok((config, table))
}

fn overlay(below: &mut toml::Table, above: toml::Table) {
    for (key, value) in above {
        match (below.get_mut(&key), value) {
            (Some(toml::Value::Table(below)), toml::Value::Table(above)) => overlay(below, above),
            (_, value) => drop(below.insert(key, value)),
        }
    }
}

/// The JSON Schema of a file that users type, for editors.
pub struct Schema(schemars::Schema);

impl Schema {
    pub fn of<T: JsonSchema>() -> Self {
        Self(schemars::generate::SchemaSettings::draft07().into_generator().into_root_schema_for::<T>())
    }
}

impl fmt::Display for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", serde_json::to_string_pretty(&self.0).map_err(|_| fmt::Error)?)
    }
}
