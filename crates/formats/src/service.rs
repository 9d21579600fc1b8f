//! Roles and their services: the same shape in a manifest and in init's control messages.
//!
//! For a service with an `image`, the builder fills in `container`, and whatever the manifest leaves to the image.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::container::Container;
use crate::schedule::Schedule;
use crate::text::{NAME_RULE, is_name};
use crate::units::{ByteSize, MIB, Span};
use crate::{signal, syscalls};

/// Services by name. A name means one service on a node, whichever roles ask for it.
pub type Services = BTreeMap<String, ServiceSpec>;

pub const MAX_SERVICES: usize = 256;
/// Each service has a folder of its own name in this one.
pub const STATE_FOLDERS: &str = "/var/lib/services";
/// Each shared folder is in this one, by its name.
pub const SHARED_FOLDERS: &str = "/var/lib/shared";
/// A service's secrets, and the files that the node config gives it, are in folders of its name in these.
pub const SECRET_FOLDERS: &str = "/run/credentials";
pub const CONFIG_FOLDERS: &str = "/run/config";
/// The last core dump of each service is a file of its name in this folder.
pub const CORE_DUMPS: &str = "/var/lib/ashlar/core-dumps";
/// The ids that a node gives to services' users.
pub const USERS: Range<u32> = 61_000..65_000;
/// The longest that a service may take to stop before it is killed, which is also the default.
pub const MAX_STOP_TIMEOUT: Span = Span::seconds(60);
/// The `oom_score_adjust` of what a node cannot do without. Kubernetes gives its most protected pods -997.
pub const LAST_TO_BE_KILLED: i16 = -999;
/// Log sources that are not the user's services.
pub const RESERVED_NAMES: [&str; 3] = ["init", "kernel", "role-manager"];

/// A named set of services.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "authoring", derive(schemars::JsonSchema), serde(deny_unknown_fields))]
pub struct Role {
    #[serde(default)]
    pub services: Services,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "authoring", derive(schemars::JsonSchema), serde(deny_unknown_fields))]
pub struct ServiceSpec {
    /// The program, by absolute path, and its arguments. No shell reads them. With `image`, it replaces the
    /// image's entry point and default arguments.
    #[serde(default)]
    pub command: Vec<String>,
    /// A container image to run: an archive such as "images/app.tar", or a reference to a registry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// With `image`: the arguments of its entry point, instead of its default ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub args: Option<Vec<String>>,
    /// With `image`: folders to keep across restarts and updates, besides the image's own volumes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "authoring", schemars(skip))]
    pub container: Option<Container>,
    /// A command that makes the service's data before its first start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub setup: Option<Setup>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Services that must be healthy before this one starts. They are stopped after it.
    #[serde(default)]
    pub after: Vec<String>,
    /// Without a check, a service is healthy once it has stayed up for a moment.
    #[serde(default)]
    pub health: Option<Health>,
    #[serde(default)]
    pub restart: Restart,
    /// The most memory that the service's processes may use together.
    #[serde(default)]
    pub memory: Option<ByteSize>,
    /// The most processor time that it may use, in cores: 0.5 is half of one.
    #[serde(default)]
    pub cpu: Option<f64>,
    /// From -999 to 1000. When memory runs out, the kernel ends a service with a higher number sooner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oom_score_adjust: Option<i16>,
    /// Runs as root with every capability, instead of as a user of its own.
    #[serde(default)]
    pub privileged: bool,
    /// Capabilities for an unprivileged service, such as "net_bind_service".
    #[serde(default)]
    pub capabilities: Vec<String>,
    /// The signal that asks it to stop, such as "SIGINT". Default SIGTERM, or what its image says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<String>,
    /// The time between that signal and SIGKILL. Default 60s, which is the most.
    #[serde(default)]
    pub stop_timeout: Option<Span>,
    /// A fixed id for its user and group, from 1 to 60999. Without it, the node chooses one.
    #[serde(default)]
    pub uid: Option<u32>,
    /// Runs it at these times, in cron's five fields, such as "30 2 * * *".
    #[serde(default)]
    pub schedule: Option<String>,
    /// Secrets that it is given, as the files $CREDENTIALS_DIRECTORY/NAME. It waits for them.
    #[serde(default)]
    pub secrets: Vec<String>,
    /// Links that must have an address before it starts. It is restarted when their addresses change.
    #[serde(default)]
    pub needs_addresses: Vec<String>,
    /// Folders, at /var/lib/shared/NAME, that it shares with the other services that name them.
    #[serde(default)]
    pub shared_folders: Vec<String>,
    /// Devices that it may use, or folders of them, such as "/dev/ttyUSB0".
    #[serde(default)]
    pub devices: Vec<String>,
    /// Lets it see every process of the machine.
    #[serde(default)]
    pub host_processes: bool,
    /// Groups of system calls that it may make though the filter refuses them, such as "io_uring"; or "all".
    #[serde(default)]
    pub syscalls: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "authoring", derive(schemars::JsonSchema), serde(deny_unknown_fields))]
pub struct Setup {
    /// It is run as the service is, and must exit with 0.
    pub command: Vec<String>,
    /// The name of the file or folder that it makes in the state folder. It runs only while that is missing.
    pub creates: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "authoring", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    /// Started again whenever it ends.
    #[default]
    Always,
    /// A task: started again until it exits with 0, and healthy from then on.
    OnFailure,
    /// A task that is tried once.
    Never,
}

/// Exactly one of `tcp`, `http` and `exec`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "authoring", derive(schemars::JsonSchema), serde(deny_unknown_fields))]
#[serde(default)]
pub struct Health {
    /// A port on the node's loopback address that must accept a connection.
    pub tcp: Option<u16>,
    /// A URL, "http://127.0.0.1:PORT/PATH", that must answer 2xx or 3xx.
    pub http: Option<String>,
    /// A command, run as the service is, that must exit with 0.
    pub exec: Option<Vec<String>>,
    /// The time between checks once healthy. Default 10s.
    pub interval: Option<Span>,
    /// The longest that one check may take. Default 5s.
    pub timeout: Option<Span>,
    /// Restarts a new process that is not healthy after this long. Without it, the process is left running, and
    /// is reported after 5m.
    pub start_timeout: Option<Span>,
}

/// A fault in one service, and the key that holds it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("service {service:?}: {key}: {problem}")]
pub struct Error {
    pub service: String,
    pub key: &'static str,
    pub problem: String,
}

/// In the order of their numbers, from linux/capability.h.
pub const CAPABILITIES: [&str; 41] = [
    "chown",
    "dac_override",
    "dac_read_search",
    "fowner",
    "fsetid",
    "kill",
    "setgid",
    "setuid",
    "setpcap",
    "linux_immutable",
    "net_bind_service",
    "net_broadcast",
    "net_admin",
    "net_raw",
    "ipc_lock",
    "ipc_owner",
    "sys_module",
    "sys_rawio",
    "sys_chroot",
    "sys_ptrace",
    "sys_pacct",
    "sys_admin",
    "sys_boot",
    "sys_nice",
    "sys_resource",
    "sys_time",
    "sys_tty_config",
    "mknod",
    "lease",
    "audit_write",
    "audit_control",
    "setfcap",
    "mac_override",
    "mac_admin",
    "syslog",
    "wake_alarm",
    "block_suspend",
    "audit_read",
    "perfmon",
    "bpf",
    "checkpoint_restore",
];

/// The mask for names such as `net_raw` or `CAP_NET_RAW`, or the first name that is unknown.
pub fn capability_mask(names: &[String]) -> Result<u64, &str> {
    names.iter().try_fold(0, |mask, name| {
        let lower = name.trim().to_ascii_lowercase();
        let bare = lower.strip_prefix("cap_").unwrap_or(&lower);
        CAPABILITIES.iter().position(|known| *known == bare).map(|bit| mask | 1 << bit).ok_or(name.as_str())
    })
}

/// The port and path of a health check's URL. Checks never leave the node.
pub fn http_target(url: &str) -> Option<(u16, &str)> {
    let rest = url.strip_prefix("http://")?;
    let (authority, path) = rest.find('/').map_or((rest, "/"), |slash| rest.split_at(slash));
    let (host, port) = authority.split_once(':').unwrap_or((authority, "80"));
    let local = host == "127.0.0.1" || host.eq_ignore_ascii_case("localhost");
    let port = port.parse().ok().filter(|port| *port != 0)?;
    (local && path.bytes().all(|b| b.is_ascii_graphic())).then_some((port, path))
}

type Fault = (&'static str, String);

fn require(holds: bool, key: &'static str, problem: &str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err((key, problem.into())) }
}

/// The builder looks for a program in an image's PATH, so `is_in_image` allows any name.
fn check_command(command: &[String], is_in_image: bool, key: &'static str) -> Result<(), Fault> {
    let absolute = is_in_image || command.first().is_some_and(|program| program.starts_with('/'));
    require(absolute, key, "begin with the program's absolute path, such as [\"/usr/bin/app\", \"--flag\"]")?;
    require(
        !command.iter().any(|word| word.contains('\0')),
        key,
        "an argument holds a NUL character; remove it",
    )
}

impl Health {
    fn check(&self, is_in_image: bool) -> Result<(), Fault> {
        let kinds = [self.tcp.is_some(), self.http.is_some(), self.exec.is_some()];
        require(kinds.iter().filter(|set| **set).count() == 1, "health", "give one of tcp, http and exec")?;
        require(self.tcp != Some(0), "health", "tcp must be a port from 1 to 65535")?;
        let url_is_good = self.http.as_deref().is_none_or(|url| http_target(url).is_some());
        require(url_is_good, "health", "write http as \"http://127.0.0.1:PORT/PATH\"")?;
        let mut spans = [self.interval, self.timeout, self.start_timeout].into_iter().flatten();
        require(spans.all(|span| span.0.as_millis() >= 100), "health", "its times must be at least 100ms")?;
        require(self.exec.as_ref().is_none_or(|it| !it.is_empty()), "health", "exec names no program")?;
        self.exec.as_deref().map_or(Ok(()), |command| check_command(command, is_in_image, "health"))
    }
}

/// What is wrong with a variable of the environment, if anything.
pub fn check_variable(key: &str, value: &str) -> Result<(), String> {
    if key.is_empty() || key.contains(['=', '\0']) || value.contains('\0') {
        return Err(format!("{key:?}: a name cannot be empty or hold '=', and nothing may hold NUL"));
    }
    Ok(())
}

impl ServiceSpec {
    /// Whether it is meant to end, and not to keep running.
    pub fn is_task(&self) -> bool {
        self.restart != Restart::Always || self.schedule.is_some()
    }

    /// Whether it has an image that the builder has yet to read.
    fn is_unresolved(&self) -> bool {
        self.image.is_some() && self.container.is_none()
    }

    fn check_program(&self) -> Result<(), Fault> {
        check_command(&self.command, self.is_unresolved(), "command")?;
        if self.image.is_none() {
            require(self.args.is_none(), "args", "this goes only with image; put the arguments in command")?;
            require(self.volumes.is_empty(), "volumes", "this goes only with image; use its state folder")?;
        }
        check_command(self.args.as_deref().unwrap_or_default(), true, "args")?;
        let is_path = |path: &String| path.starts_with('/') && !path.contains('\0');
        require(self.volumes.iter().all(is_path), "volumes", "give absolute paths, such as \"/data\"")?;
        let is_known = self.stop_signal.as_deref().is_none_or(|name| signal::number(name).is_some());
        require(is_known, "stop_signal", "name a standard signal, such as \"SIGINT\"")?;
        let Some(Setup { command, creates }) = &self.setup else { return Ok(()) };
        require(self.image.is_none(), "setup", "a container's entry point makes its data; remove setup")?;
        let is_entry = !creates.is_empty() && !creates.starts_with('.') && !creates.contains(['/', '\0']);
        require(is_entry, "setup", "creates is one name in the state folder, such as \"data\"")?;
        check_command(command, false, "setup")
    }

    fn check_schedule(&self) -> Result<(), Fault> {
        let Some(schedule) = &self.schedule else { return Ok(()) };
        schedule.parse::<Schedule>().map_err(|problem| ("schedule", problem))?;
        require(
            self.health.is_none(),
            "health",
            "a scheduled run is judged by its exit code; remove health",
        )?;
        require(
            self.restart == Restart::Always,
            "restart",
            "the schedule says when it runs again; remove restart",
        )
    }

    fn check_grants(&self, name: &str, all: &Services) -> Result<(), Fault> {
        for (key, names) in [("secrets", &self.secrets), ("shared_folders", &self.shared_folders)] {
            require(names.iter().all(|name| is_name(name)), key, NAME_RULE)?;
        }
        require(
            !self.needs_addresses.iter().any(String::is_empty),
            "needs_addresses",
            "give the names of links",
        )?;
        let is_device = |path: &String| {
            let is_plain = |part: &str| !["", ".", ".."].contains(&part) && !part.contains('\0');
            path.strip_prefix("/dev/").is_some_and(|rest| rest.split('/').all(is_plain))
        };
        require(
            self.devices.iter().all(is_device),
            "devices",
            "give paths in /dev, such as \"/dev/ttyUSB0\"",
        )?;
        if let Some(unknown) = self.syscalls.iter().find(|name| !syscalls::is_grant(name)) {
            let known = syscalls::GROUPS.iter().map(|group| group.name).collect::<Vec<_>>().join(", ");
            return Err((
                "syscalls",
                format!("{unknown:?} is no group of system calls; give {known} or all"),
            ));
        }
        if let Some(uid) = self.uid {
            require(
                (1..USERS.start).contains(&uid),
                "uid",
                &format!("give a number from 1 to {}", USERS.start - 1),
            )?;
            require(!self.privileged, "uid", "a privileged service is root; remove one of the two")?;
            let is_own = all.iter().all(|(other, spec)| other == name || spec.uid != self.uid);
            require(is_own, "uid", "another service has this id; to share files, use shared_folders")?;
        }
        Ok(())
    }

    fn check(&self, name: &str, all: &Services) -> Result<(), Fault> {
        require(is_name(name), "name", NAME_RULE)?;
        require(!RESERVED_NAMES.contains(&name), "name", "Ashlar uses this name itself; choose another")?;
        self.check_program()?;
        for (key, value) in &self.env {
            check_variable(key, value).map_err(|problem| ("env", problem))?;
        }
        if let Some(missing) = self.after.iter().find(|other| !all.contains_key(*other)) {
            return Err(("after", format!("there is no service {missing:?}; add it to this role")));
        }
        if let Some(health) = &self.health {
            health.check(self.is_unresolved())?;
            let problem = "a task is healthy when it exits with 0; remove health, or restart";
            require(self.restart == Restart::Always, "health", problem)?;
        }
        require(self.memory.is_none_or(|limit| limit.0 >= MIB), "memory", "give at least \"1MiB\"")?;
        let is_in_range =
            self.oom_score_adjust.is_none_or(|score| (LAST_TO_BE_KILLED..=1000).contains(&score));
        require(is_in_range, "oom_score_adjust", "give a number from -999 to 1000")?;
        let cpu_is_good = self.cpu.is_none_or(|cores| (0.01..=4096.0).contains(&cores));
        require(cpu_is_good, "cpu", "give a number of cores from 0.01 to 4096")?;
        let stops_in_time = self.stop_timeout.is_none_or(|span| span <= MAX_STOP_TIMEOUT);
        require(stops_in_time, "stop_timeout", &format!("give at most \"{MAX_STOP_TIMEOUT}\""))?;
        self.check_schedule()?;
        self.check_grants(name, all)?;
        let unknown = |name| format!("{name:?} is not a capability; see capabilities(7) for their names");
        capability_mask(&self.capabilities).map(drop).map_err(|name| ("capabilities", unknown(name)))
    }
}

/// Checks that `services` can run together: each is well formed, and `after` has no circle.
pub fn check(services: &Services) -> Result<(), Error> {
    let fault = |service: &str, (key, problem): Fault| Error { service: service.into(), key, problem };
    if let Some(name) = services.keys().nth(MAX_SERVICES) {
        return Err(fault(name, ("name", format!("a node runs at most {MAX_SERVICES} services"))));
    }
    for (name, spec) in services {
        spec.check(name, services).map_err(|found| fault(name, found))?;
    }
    let mut waiting: BTreeSet<&String> = services.keys().collect();
    while let Some(&first) = waiting.first() {
        let before = waiting.clone();
        waiting.retain(|name| services[*name].after.iter().any(|other| before.contains(other)));
        if waiting.len() == before.len() {
            let names = waiting.iter().map(|name| name.as_str()).collect::<Vec<_>>().join(", ");
            return Err(fault(
                first,
                ("after", format!("none of {names} can start first; break the circle")),
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checked(text: &str) -> Result<(), (String, &'static str)> {
        check(&toml::from_str(text).unwrap()).map_err(|error| (error.service, error.key))
    }

    #[test]
    fn a_fault_names_its_service_and_key() {
        for (line, key) in [
            ("after = ['b']", "after"),
            ("after = ['a']", "after"),
            ("health = {}", "health"),
            ("health = { tcp = 1, exec = ['/x'] }", "health"),
            ("health = { http = 'http://example.org/' }", "health"),
            ("health = { tcp = 1 }\nrestart = 'never'", "health"),
            ("memory = 64", "memory"),
            ("cpu = nan", "cpu"),
            ("args = []", "args"),
            ("volumes = ['/data']", "volumes"),
            ("image = 'a.tar'\nvolumes = ['data']", "volumes"),
            ("stop_signal = 'SIGSTOPP'", "stop_signal"),
            ("setup = { command = ['/b'], creates = '../b' }", "setup"),
            ("schedule = 'daily'", "schedule"),
            ("schedule = '@daily'\nrestart = 'never'", "restart"),
            ("secrets = ['../key']", "secrets"),
            ("shared_folders = ['/var/tmp']", "shared_folders"),
            ("devices = ['/dev/../etc']", "devices"),
            ("syscalls = ['fly']", "syscalls"),
            ("uid = 0", "uid"),
            ("uid = 5\n[b]\ncommand = ['/b']\nuid = 5", "uid"),
            ("capabilities = ['fly']", "capabilities"),
            ("stop_timeout = '1h'", "stop_timeout"),
            ("env = { 'A=B' = 'c' }", "env"),
        ] {
            assert_eq!(checked(&format!("[a]\ncommand = ['/a']\n{line}")), Err(("a".into(), key)), "{line}");
        }
        assert_eq!(checked("a.command = ['sh']"), Err(("a".into(), "command")));
        assert_eq!(checked("init.command = ['/a']"), Err(("init".into(), "name")));
    }

    #[test]
    fn a_chain_is_no_circle() {
        let chain = "a = { command = ['/a'], after = ['b'] }\nb = { command = ['/b'], after = ['c'] }\n";
        assert_eq!(checked(&format!("{chain}c = {{ command = ['/c'] }}")), Ok(()));
        assert!(checked(&format!("{chain}c = {{ command = ['/c'], after = ['a'] }}")).is_err());
    }

    #[test]
    fn capabilities_have_the_kernels_numbers() {
        assert_eq!(capability_mask(&["CAP_NET_RAW".into(), "bpf".into()]), Ok(1 << 13 | 1 << 39));
    }

    #[test]
    fn a_health_url_cannot_inject_headers() {
        assert_eq!(http_target("http://localhost:81/a?b"), Some((81, "/a?b")));
        assert_eq!(http_target("http://127.0.0.1"), Some((80, "/")));
        assert_eq!(http_target("http://127.0.0.1/a\r\nX: y"), None);
    }
}
