//! What a node says about itself. `ashlar node status --json` prints this, so fields are only ever added.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::cmdline::BootMode;
use crate::firewall::FirewallStatus;
use crate::network::{ClockStatus, NetworkStatus, TunnelStatus};
use crate::node_config::ConfigStatus;
use crate::storage::StorageStatus;
use crate::update::UpdateStatus;

/// How a console line begins once the node's roles are healthy.
pub const READY: &str = "ashlar: ready";
/// How a console line begins that says what a slow start is waiting for.
pub const WAITING: &str = "ashlar: not ready yet: ";
/// How a console line begins when the node cannot become ready.
pub const FAILED: &str = "ashlar: failed: ";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// The image's name.
    pub image: String,
    pub version: String,
    /// Storage is mounted and every service of the node's roles is healthy.
    pub ready: bool,
    /// What keeps the node from being ready, by the part that found it.
    pub failures: BTreeMap<String, String>,
    /// What it waits for before it can be ready, other than its storage and services. By part.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub waits: BTreeMap<String, String>,
    /// What is wrong but leaves it ready, by part. Storage, the network and the config have lists of their own.
    pub warnings: BTreeMap<String, String>,
    /// The node is stopping its services in order to power off or reboot.
    pub shutting_down: bool,
    pub roles: Vec<String>,
    pub boot: BootStatus,
    pub config: ConfigStatus,
    pub storage: StorageStatus,
    pub network: NetworkStatus,
    pub firewall: FirewallStatus,
    /// By the link's name.
    pub wireguard: BTreeMap<String, TunnelStatus>,
    pub clock: ClockStatus,
    pub update: UpdateStatus,
    /// None unless this boot installs the image.
    pub installer: Option<InstallerStatus>,
    pub services: BTreeMap<String, ServiceStatus>,
    /// The names of the secrets that the node holds.
    pub secrets: BTreeMap<String, crate::secret::Source>,
}

impl Status {
    pub fn all_warnings(&self) -> impl Iterator<Item = &String> {
        let listed = self.storage.warnings.iter().chain(&self.network.problems).chain(&self.config.warnings);
        let of_tunnels = self.wireguard.values().flat_map(|tunnel| &tunnel.problems);
        self.waits.values().chain(self.warnings.values()).chain(listed).chain(of_tunnels)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct InstallerStatus {
    /// The last thing that it said, other than a question.
    pub step: String,
    /// The lines of the question that waits for an answer, if one does.
    pub question: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Slot {
    A,
    B,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct BootStatus {
    pub mode: BootMode,
    /// None when the root is not on an installed disk.
    pub slot: Option<Slot>,
    pub secure_boot: bool,
    pub root_hash: String,
    pub kernel: String,
    /// The hardware watchdog that init feeds.
    pub watchdog: Option<String>,
    /// In the order in which they ended. Some overlap.
    pub phases: Vec<Phase>,
}

/// A part of the boot, in milliseconds since the kernel started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    pub start_ms: u64,
    pub end_ms: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ServiceState {
    /// For storage, or for a service that it comes after.
    #[default]
    Waiting,
    /// Running, but not yet healthy.
    Starting,
    Healthy,
    /// Running, but its last check failed.
    Unhealthy,
    /// Ended, and will be started again after a pause.
    Restarting,
    Stopping,
    /// A task that exited with 0.
    Finished,
    /// A task that failed and is not tried again.
    Failed,
    /// Between the runs of its schedule.
    Scheduled,
    /// In a run of its schedule.
    Running,
}

impl ServiceState {
    pub fn is_healthy(self) -> bool {
        matches!(self, Self::Healthy | Self::Finished | Self::Scheduled | Self::Running)
    }

    /// Whether it has a process, or is about to.
    pub fn is_running(self) -> bool {
        matches!(self, Self::Starting | Self::Healthy | Self::Unhealthy | Self::Stopping | Self::Running)
    }
}

impl fmt::Display for ServiceState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_ascii_lowercase())
    }
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    pub fn is_success(self) -> bool {
        self == Self::Code(0)
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(signal) => write!(f, "was killed by signal {signal}"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceStatus {
    pub state: ServiceState,
    /// What it waits for, or why it is not healthy.
    pub detail: Option<String>,
    pub pid: Option<u32>,
    pub restarts: u32,
    /// How many times in a row it has ended without staying healthy.
    pub failures: u32,
    pub last_exit: Option<Exit>,
    /// Why it last failed in this boot. It stays while the service runs again.
    pub last_failure: Option<String>,
    /// The last lines that it wrote before it last ended.
    pub last_output: Vec<String>,
    /// What its isolation has refused it in this boot, each with the grant that would allow it.
    pub denials: Vec<String>,
    /// Of a scheduled service, in seconds since 1970.
    pub next_run: Option<u64>,
    pub last_run: Option<ScheduledRun>,
}

/// A run of a scheduled service that has ended. It is remembered across reboots.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ScheduledRun {
    /// Seconds since 1970.
    pub started: u64,
    pub seconds: u64,
    /// None if it exited with 0.
    pub failure: Option<String>,
}
