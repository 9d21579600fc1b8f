//! Init's control socket.
//!
//! A client connects, writes one [`Request`] as a line of JSON, and reads [`Reply`] lines until init closes the
//! connection. Only root can connect.

use serde::{Deserialize, Serialize};

use crate::node_config::ConfigRequest;
use crate::service::Services;
use crate::storage::StorageRequest;

pub const SOCKET_PATH: &str = "/run/ashlar/init.sock";
/// Exists in a boot that installs the image instead of running roles.
pub const INSTALLING_PATH: &str = "/run/ashlar/installing";
/// How the [`Request::Announce`] of the node's key begins.
pub const KEY_ANNOUNCEMENT: &str = "key fingerprint=";
/// The longest line that init reads.
pub const MAX_CALL_SIZE: u64 = 4 << 20;
/// Each service has a cgroup of its own name in this folder.
pub const SERVICE_CGROUPS: &str = "/sys/fs/cgroup/services";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// The whole set of services that should run. One that is unchanged is left alone. Replies with null.
    Declare {
        roles: Vec<String>,
        services: Services,
    },
    /// Replies with a [`crate::status::Status`]; with `follow`, again whenever it changes.
    Status {
        follow: bool,
    },
    /// Replies with the [`crate::node_config::NodeConfig`] in force, and again whenever it changes.
    WatchConfig,
    /// Replies with [`LogRecord`]s.
    Logs(LogQuery),
    /// Replies with null once the service has been told.
    Restart {
        service: String,
    },
    /// Stops a service, and replies with null once it has gone. It stays stopped until the connection ends.
    Hold {
        service: String,
    },
    /// Replies with the [`crate::launch::Plan`] of a running service, without its command.
    GetPlan {
        service: String,
    },
    /// Replies with the text of a note, or with null if there is none.
    ReadNote(Note),
    /// Replies with null. A node without a disk keeps it only until it reboots.
    WriteNote(Note, String),
    /// Replies with null, then shuts down.
    Power(Power),
    /// Writes one line to the console, after "ashlar: ". Replies with null.
    Announce(String),
    /// Says in the status what is wrong with one part of the role manager, or that nothing is. Replies with null.
    Report {
        part: String,
        problem: Option<Problem>,
    },
    /// Replaces the names that /etc/hosts has for other machines. Replies with null.
    Hosts(Vec<Host>),
    /// How far the cluster's clock is ahead of the node's, measured just now. Replies with null.
    ClusterTime(ClockOffset),
    /// Answers the installer's question, as a line on the console would. Replies with null if it is taken.
    Answer(String),
    Config(ConfigRequest),
    Secret(crate::secret::SecretRequest),
    Storage(StorageRequest),
    Update(crate::update::UpdateRequest),
}

/// A file on the ESP, for what the role manager must know while /var is locked. Whoever has the disk can read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Note {
    Revoked,
    Beacon,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Problem {
    Warning(String),
    /// It keeps the node from being ready.
    Failure(String),
    /// So does this, but it is no fault, and should pass by itself.
    Wait(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClockOffset {
    pub ahead_us: i64,
    pub round_trip_us: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub address: std::net::IpAddr,
    pub names: Vec<String>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply<T> {
    Ok(T),
    Error(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Power {
    Reboot,
    Off,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LogQuery {
    /// A service, "init", "kernel" or "role-manager". Without it: all of them.
    pub source: Option<String>,
    /// 0 is this boot, 1 the one before.
    pub boots_ago: u32,
    /// Only the last so many lines.
    pub lines: Option<u32>,
    pub follow: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogRecord {
    /// Milliseconds since 1970, by the node's clock at the time.
    pub time_ms: u64,
    /// Milliseconds since the kernel started.
    pub uptime_ms: u64,
    pub source: String,
    /// One line, with control characters made visible.
    pub text: String,
}
