//! The metrics, in Prometheus's text format. One that the kernel does not offer is left out.

use std::collections::BTreeMap;

use ashlar_formats::control::SERVICE_CGROUPS;
use ashlar_formats::network::LinkState;
use ashlar_formats::status::Status;
use ashlar_formats::storage::{HalfState, MirrorState, Usage, VolumeState};

/// Each name, after "ashlar_", and its help. A name that ends in "_total" is a counter.
const FAMILIES: [(&str, &str); 41] = [
    ("info", "The image that the node runs."),
    ("ready", "Whether storage is mounted and every service is healthy."),
    ("role", "A role that the node has."),
    ("secure_boot", "Whether the node booted with Secure Boot on."),
    ("uptime_seconds", "Time since the kernel started."),
    ("boot_phase_seconds", "Time that a part of the boot took."),
    ("clock_synchronised", "Whether a time server has answered lately."),
    ("update_rolled_back", "Whether the node rolled back from the last version that it tried."),
    ("update_check_timestamp_seconds", "When the node last checked its update channel."),
    ("update_check_success", "Whether that check succeeded."),
    ("update_channel_info", "The version that the update channel offers."),
    ("cpu_seconds_total", "Time that all processors together spent in a mode."),
    ("load1", "The load average over one minute."),
    ("memory_bytes", "Memory that the kernel manages."),
    ("memory_available_bytes", "Memory that can be had without swapping."),
    ("volume_mounted", "Whether a volume is mounted."),
    ("volume_encrypted", "Whether a volume is encrypted."),
    ("volume_size_bytes", "The size of a volume."),
    ("volume_free_bytes", "What a service can still write to a volume."),
    ("volume_free_inodes", "Files that can still be made on a volume."),
    ("mirror_state", "Whether a mirror is in a state: synced, syncing or degraded."),
    ("mirror_disk_in_sync", "Whether one disk of a mirror has every write."),
    ("mirror_sync_ratio", "How much of a mirror that is syncing has been copied."),
    ("mirror_scrub_timestamp_seconds", "When the last scrub of a mirror ended."),
    ("mirror_scrub_mismatched_bytes", "How much of its two halves that scrub found to differ."),
    ("mirror_scrub_findings", "Faults that it found in the root slots and ESPs."),
    ("link_up", "Whether a link has a carrier."),
    ("link_receive_bytes_total", "Bytes that a link received."),
    ("link_transmit_bytes_total", "Bytes that a link sent."),
    ("link_receive_errors_total", "Bad packets that a link received."),
    ("link_transmit_errors_total", "Packets that a link failed to send."),
    ("service_healthy", "Whether a service is healthy, or a task has finished."),
    ("service_restarts_total", "Times that a service was started again."),
    ("service_cpu_seconds_total", "Processor time that a service used."),
    ("service_memory_bytes", "Memory that a service holds, with its page cache."),
    ("service_oom_kills_total", "Processes of a service that were killed for want of memory."),
    ("service_tasks", "Processes and threads of a service."),
    ("service_last_run_success", "Whether the last run of a scheduled service exited with 0."),
    ("service_last_run_timestamp_seconds", "When the last run of a scheduled service began."),
    ("service_last_run_duration_seconds", "How long the last run of a scheduled service took."),
    ("service_next_run_timestamp_seconds", "When a scheduled service is next due."),
];

/// The columns of /proc/stat, which count hundredths of a second.
const CPU_MODES: [&str; 8] = ["user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal"];

const SYSTEM_CGROUPS: &str = "/sys/fs/cgroup/system";

type Read<'a> = &'a dyn Fn(&str) -> String;

/// The lines of each family.
#[derive(Default)]
struct Samples(BTreeMap<&'static str, String>);

impl Samples {
    fn add(&mut self, family: &'static str, labels: &[(&str, &str)], value: impl Into<Option<f64>>) {
        debug_assert!(FAMILIES.iter().any(|(name, _)| *name == family));
        let Some(value) = value.into() else { return };
        let escape = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels: Vec<_> = labels.iter().map(|(key, text)| format!("{key}=\"{}\"", escape(text))).collect();
        let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        *self.0.entry(family).or_default() += &format!("ashlar_{family}{labels} {value}\n");
    }
}

/// The numbers that follow `key` on the line that begins with it.
fn after<'a>(text: &'a str, key: &str) -> impl Iterator<Item = f64> + 'a {
    let line = text.lines().find(|line| line.split_whitespace().next() == Some(key));
    line.unwrap_or_default().split_whitespace().skip(1).map_while(|word| word.parse().ok())
}

fn first(text: &str) -> Option<f64> {
    text.split_whitespace().next()?.parse().ok()
}

pub fn render(status: &Status, read: Read) -> String {
    let mut samples = Samples::default();
    add_node(&mut samples, status, read);
    add_updates(&mut samples, status);
    add_volumes(&mut samples, status);
    add_mirrors(&mut samples, status);
    add_links(&mut samples, status, read);
    add_services(&mut samples, status, read);
    let family = |(name, help): (&str, &str)| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        Some(format!("# HELP ashlar_{name} {help}\n# TYPE ashlar_{name} {kind}\n{}", samples.0.get(name)?))
    };
    FAMILIES.into_iter().filter_map(family).collect()
}

fn add_node(samples: &mut Samples, status: &Status, read: Read) {
    let info = [("image", &*status.image), ("version", &status.version), ("kernel", &status.boot.kernel)];
    samples.add("info", &info, 1.0);
    samples.add("ready", &[], f64::from(status.ready));
    for role in &status.roles {
        samples.add("role", &[("role", role)], 1.0);
    }
    samples.add("secure_boot", &[], f64::from(status.boot.secure_boot));
    samples.add("uptime_seconds", &[], first(&read("/proc/uptime")));
    for phase in &status.boot.phases {
        let seconds = phase.end_ms.saturating_sub(phase.start_ms) as f64 / 1e3;
        samples.add("boot_phase_seconds", &[("phase", &phase.name)], seconds);
    }
    samples.add("clock_synchronised", &[], f64::from(status.clock.synchronised));
    for (mode, ticks) in CPU_MODES.into_iter().zip(after(&read("/proc/stat"), "cpu")) {
        samples.add("cpu_seconds_total", &[("mode", mode)], ticks / 100.0);
    }
    samples.add("load1", &[], first(&read("/proc/loadavg")));
    let memory = read("/proc/meminfo");
    for (family, key) in [("memory_bytes", "MemTotal:"), ("memory_available_bytes", "MemAvailable:")] {
        samples.add(family, &[], after(&memory, key).next().map(|kib| kib * 1024.0));
    }
}

fn add_updates(samples: &mut Samples, status: &Status) {
    if let Some(last) = &status.update.last {
        samples.add("update_rolled_back", &[("version", &last.version)], f64::from(last.failure.is_some()));
    }
    if let Some(channel) = &status.update.channel {
        samples.add("update_check_timestamp_seconds", &[], channel.checked as f64);
        samples.add("update_check_success", &[], f64::from(!channel.failed));
        if let Some(version) = &channel.version {
            samples.add("update_channel_info", &[("version", version)], 1.0);
        }
    }
}

fn add_volumes(samples: &mut Samples, status: &Status) {
    let mut add = |mount: &str, state, encrypted: bool, usage: Option<Usage>| {
        let labels = [("mount", mount)];
        samples.add("volume_mounted", &labels, f64::from(state == VolumeState::Mounted));
        samples.add("volume_encrypted", &labels, f64::from(encrypted));
        samples.add("volume_size_bytes", &labels, usage.map(|usage| usage.bytes as f64));
        samples.add("volume_free_bytes", &labels, usage.map(|usage| usage.free_bytes as f64));
        samples.add("volume_free_inodes", &labels, usage.map(|usage| usage.free_inodes as f64));
    };
    add("/var", status.storage.state, status.storage.encrypted, status.storage.usage);
    for disk in status.storage.disks.values() {
        add(&disk.mount.to_string_lossy(), disk.state, disk.encrypted, disk.usage);
    }
}

fn add_mirrors(samples: &mut Samples, status: &Status) {
    for (name, mirror) in status.storage.mirrors() {
        let mount = match name.map(|name| status.storage.disks.get(name)) {
            None => "/var".into(),
            Some(Some(disk)) => disk.mount.to_string_lossy(),
            Some(None) => continue,
        };
        let mount = ("mount", &*mount);
        for state in MirrorState::ALL {
            samples.add(
                "mirror_state",
                &[mount, ("state", &state.to_string())],
                f64::from(mirror.state == state),
            );
        }
        for disk in &mirror.disks {
            let labels =
                [mount, ("serial", disk.serial.as_deref().unwrap_or_default()), ("device", &disk.name)];
            samples.add("mirror_disk_in_sync", &labels, f64::from(disk.state == HalfState::InSync));
        }
        samples.add("mirror_sync_ratio", &[mount], mirror.percent.map(|percent| f64::from(percent) / 100.0));
        if let Some(scrub) = &mirror.last_scrub {
            samples.add("mirror_scrub_timestamp_seconds", &[mount], scrub.finished as f64);
            samples.add("mirror_scrub_mismatched_bytes", &[mount], scrub.mismatched_bytes as f64);
            samples.add("mirror_scrub_findings", &[mount], scrub.findings.len() as f64);
        }
    }
}

fn add_links(samples: &mut Samples, status: &Status, read: Read) {
    for link in &status.network.links {
        let labels = [("link", &*link.name)];
        samples.add("link_up", &labels, f64::from(link.state == LinkState::Up));
        for (family, file) in [
            ("link_receive_bytes_total", "rx_bytes"),
            ("link_transmit_bytes_total", "tx_bytes"),
            ("link_receive_errors_total", "rx_errors"),
            ("link_transmit_errors_total", "tx_errors"),
        ] {
            samples.add(
                family,
                &labels,
                first(&read(&format!("/sys/class/net/{}/statistics/{file}", link.name))),
            );
        }
    }
}

fn add_services(samples: &mut Samples, status: &Status, read: Read) {
    for (name, service) in &status.services {
        let labels = [("service", &**name)];
        let group = if name == "role-manager" { SYSTEM_CGROUPS } else { SERVICE_CGROUPS };
        let cgroup = |file: &str| read(&format!("{group}/{name}/{file}"));
        samples.add("service_healthy", &labels, f64::from(service.state.is_healthy()));
        samples.add("service_restarts_total", &labels, f64::from(service.restarts));
        let microseconds = after(&cgroup("cpu.stat"), "usage_usec").next();
        samples.add("service_cpu_seconds_total", &labels, microseconds.map(|us| us / 1e6));
        samples.add("service_memory_bytes", &labels, first(&cgroup("memory.current")));
        samples.add("service_oom_kills_total", &labels, after(&cgroup("memory.events"), "oom_kill").next());
        samples.add("service_tasks", &labels, first(&cgroup("pids.current")));
        if let Some(run) = &service.last_run {
            samples.add("service_last_run_success", &labels, f64::from(run.failure.is_none()));
            samples.add("service_last_run_timestamp_seconds", &labels, run.started as f64);
            samples.add("service_last_run_duration_seconds", &labels, run.seconds as f64);
        }
        samples.add("service_next_run_timestamp_seconds", &labels, service.next_run.map(|time| time as f64));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_units_become_seconds_and_bytes_and_labels_stay_text() {
        let mut status = Status { version: "1\"} 7\nx\\".into(), ..Status::default() };
        status.services.insert("web".into(), Default::default());
        let page = render(&status, &|path| match path.rsplit('/').next().unwrap() {
            "stat" => "cpu  150 0 25 1000\ncpu0 1 1 1 1\n".into(),
            "meminfo" => "MemTotal:  2048 kB\n".into(),
            "cpu.stat" => "usage_usec 2500000\nuser_usec 1\n".into(),
            "memory.events" => "oom 9\noom_kill 2\n".into(),
            _ => String::new(),
        });
        for line in [
            r#"ashlar_info{image="",version="1\"} 7\nx\\",kernel=""} 1"#,
            r#"ashlar_cpu_seconds_total{mode="system"} 0.25"#,
            "ashlar_memory_bytes 2097152",
            "# TYPE ashlar_service_cpu_seconds_total counter",
            r#"ashlar_service_cpu_seconds_total{service="web"} 2.5"#,
            r#"ashlar_service_oom_kills_total{service="web"} 2"#,
        ] {
            assert!(page.lines().any(|found| found == line), "{line} is not in\n{page}");
        }
        assert!(!page.contains("ashlar_service_tasks"));
    }
}
