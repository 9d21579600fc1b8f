//! The plan that the launcher is given. Every service, check, helper and job starts through it.
//!
//! The launcher is init's own program, which is in memory, so starting it never waits for a disk. Whatever may
//! wait, such as entering a folder or loading the real program, then happens in the new process.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::container::Container;

/// It is run as `PROGRAM SUBCOMMAND FILE`, where the file holds a [`Plan`] as JSON.
pub const PROGRAM: &str = "/proc/1/exe";
pub const SUBCOMMAND: &str = "launch";
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";

pub const DEBUG_LAYER: &str = "debug";
/// That layer's folder, which only root can enter. It holds busybox.
pub const DEBUG_FOLDER: &str = "/usr/lib/ashlar/debug";

/// The process keeps the launcher's three streams, and leads a session of its own.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Plan {
    /// Bytes, as a file's name need not be UTF-8.
    pub command: Vec<Vec<u8>>,
    /// Its whole environment.
    pub env: BTreeMap<String, String>,
    /// The folder of the cgroup to join.
    pub cgroup: Option<PathBuf>,
    pub oom_score_adjust: i16,
    /// Folders to bind, each with the mount point that it covers for this process alone.
    pub private_mounts: Vec<(PathBuf, PathBuf)>,
    /// Instead of running a command, builds a sandbox and holds it open.
    pub sandbox: Option<Sandbox>,
    /// The process that holds the sandbox to enter.
    pub enter: Option<u32>,
    /// The system calls to refuse, by number. Without it, there is no filter.
    pub refused_calls: Option<Vec<u32>>,
    /// The id by which the kernel's audit log names it.
    pub login_id: Option<u32>,
    /// Its input is a terminal, which becomes its controlling one.
    pub terminal: bool,
    /// A program that acts as whichever command it is called by, for a command that is not found.
    pub toolbox: Option<PathBuf>,
    pub root: Option<PathBuf>,
    /// Where it starts. Without it: /.
    pub folder: Option<PathBuf>,
    /// Without it: root.
    pub user: Option<User>,
}

/// A view of the machine for one service. Its holder writes [`SANDBOX_READY`] once it can be entered.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sandbox {
    /// Folders that look empty, but for the entries that are named beside each.
    pub hidden: Vec<(PathBuf, Vec<String>)>,
    /// Devices, or folders of them, beyond the few that every process needs.
    pub devices: Vec<PathBuf>,
    /// The user who gets those.
    pub owner: u32,
    /// The holder is the first process of a new PID namespace.
    pub own_processes: bool,
    /// Takes the place of the machine's root, so nothing needs to be hidden.
    pub container: Option<ContainerView>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ContainerView {
    pub container: Container,
    /// A folder in memory, for what it writes outside its volumes.
    pub scratch: PathBuf,
    /// The folder that holds its volumes.
    pub state: PathBuf,
    /// Folders of the machine, which it finds at the same paths.
    pub read_only: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    /// It has the machine's /dev, and may write to /proc and /sys.
    pub privileged: bool,
}

pub const SANDBOX_READY: &str = "ready";

#[derive(Clone, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// The mask of the capabilities that it keeps.
    pub capabilities: u64,
    /// The mask of those that any program can gain, even as root.
    pub bounding: u64,
}

impl User {
    /// With a group of the same id.
    pub fn new(id: u32, capabilities: u64) -> Self {
        Self { uid: id, gid: id, groups: Vec::new(), capabilities, bounding: u64::MAX }
    }
}
