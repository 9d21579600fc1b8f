//! Decides whether the node is ready, and says so on the console.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ashlar_formats::status::{READY, Status, WAITING};
use ashlar_formats::storage::{DataDisk, VolumeState};
use tokio::time::{Instant, sleep_until};

use crate::supervisor::{ROLE_MANAGER, Supervisor};
use crate::{config, console, uptime};

/// How long a node waits for an address before it is ready without one.
const ADDRESS_WAIT: Duration = Duration::from_secs(8);

/// How often a node that has never been ready looks at what it waits for, and says it if that has changed.
const REPORT_INTERVAL: Duration = Duration::from_secs(20);

fn is_ready(status: &Status, disks: &[DataDisk]) -> bool {
    status.storage.state == VolumeState::Mounted
        && disks
            .iter()
            .all(|disk| disk.optional || status.storage.awaited(std::slice::from_ref(disk)).is_none())
        && status.failures.is_empty()
        && status.waits.is_empty()
        && !status.shutting_down
        && status.services.iter().all(|(name, service)| name == ROLE_MANAGER || service.state.is_healthy())
}

fn ready_line(status: &Status) -> String {
    let address = status.network.addresses.first().map_or("none".into(), ToString::to_string);
    let roles = if status.roles.is_empty() { "none".into() } else { status.roles.join(",") };
    format!("{READY} version={} address={address} roles={roles}", status.version)
}

fn awaited(status: &Status) -> Option<String> {
    if status.storage.state != VolumeState::Mounted {
        return Some(format!("the state volume is {}", status.storage.state));
    }
    let late = status.services.iter().filter(|(name, it)| *name != ROLE_MANAGER && !it.state.is_healthy());
    let late = late.map(|(name, service)| match &service.detail {
        Some(detail) => format!("service {name} is {} ({detail})", service.state),
        None => format!("service {name} is {}", service.state),
    });
    status.waits.values().cloned().chain(late).reduce(|all, next| format!("{all}; {next}"))
}

pub async fn run(supervisor: Arc<Supervisor>) -> Result<()> {
    let node = &supervisor.node;
    let (started_ms, address_deadline) = (uptime::ms(), Instant::now() + ADDRESS_WAIT);
    let (mut status, mut converged) = (node.status.subscribe(), supervisor.converged.subscribe());
    let mut said = None;
    let (mut next_report, mut reported) = (Some(Instant::now() + REPORT_INTERVAL), None);
    loop {
        let patient = Instant::now() < address_deadline;
        let line = {
            let status = status.borrow_and_update();
            let waits_for_address = patient && status.network.addresses.is_empty();
            (*converged.borrow_and_update()
                && is_ready(&status, &node.config.borrow().disks)
                && !config::may_be_outdated()
                && !waits_for_address)
                .then(|| ready_line(&status))
        };
        node.update(|status| status.ready = line.is_some());
        // Said again when the address or the roles change, or the node recovers.
        if let Some(line) = line.as_ref().filter(|_| line != said) {
            node.end_phase("roles", started_ms);
            console::say(line);
            next_report = None;
        }
        // As when a cluster has given it roles.
        if line.is_none() && said.is_some() {
            (next_report, reported) = (Some(Instant::now() + REPORT_INTERVAL), None);
        }
        said = line;
        tokio::select! {
            changed = status.changed() => changed?,
            changed = converged.changed() => changed?,
            () = sleep_until(address_deadline), if patient => {}
            () = sleep_until(next_report.unwrap_or(address_deadline)), if next_report.is_some() => {
                next_report = Some(Instant::now() + REPORT_INTERVAL);
                let now = Some(&*node.status.borrow()).filter(|it| it.failures.is_empty() && !it.shutting_down).and_then(awaited);
                if let Some(news) = now.filter(|now| reported.as_ref() != Some(now)) {
                    console::say(&format!("{WAITING}{}", reported.insert(news)));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use ashlar_formats::status::{ServiceState, ServiceStatus};

    use super::*;

    #[test]
    fn ready_takes_storage_and_every_service() {
        let mut status =
            Status { version: "1.2".into(), roles: vec!["a".into(), "b".into()], ..Status::default() };
        assert!(!is_ready(&status, &[]));
        status.storage.state = VolumeState::Mounted;
        status.services.insert(ROLE_MANAGER.into(), ServiceStatus::default());
        assert!(is_ready(&status, &[]));
        assert_eq!(ready_line(&status), "ashlar: ready version=1.2 address=none roles=a,b");
        let waiting = Status { waits: [("roles".into(), "c waits".into())].into(), ..status.clone() };
        assert_eq!((is_ready(&waiting, &[]), awaited(&waiting)), (false, Some("c waits".into())));
        status.services.insert(
            "web".into(),
            ServiceStatus { state: ServiceState::Unhealthy, ..ServiceStatus::default() },
        );
        assert!(!is_ready(&status, &[]));
    }

    #[test]
    fn a_node_without_services_is_not_ready_without_a_required_disk() {
        let mut status = Status::default();
        status.storage.state = VolumeState::Mounted;
        let disk = |optional| [DataDisk { name: "data".into(), optional, ..DataDisk::default() }];
        assert!(!is_ready(&status, &disk(false)) && is_ready(&status, &disk(true)));
    }
}
