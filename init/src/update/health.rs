//! Whether a version on trial is good enough to keep: no worse than the node was before.

use std::collections::BTreeSet;

use ashlar_formats::status::Status;
use ashlar_formats::storage::VolumeState;
use serde::{Deserialize, Serialize};

use crate::supervisor::ROLE_MANAGER;

/// How the node was when the attempt began.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Baseline {
    /// Services that were not healthy.
    unwell: BTreeSet<String>,
    storage_was_closed: bool,
    had_address: bool,
    was_in_cluster: bool,
    /// The serial of its node config. A version that does not trust the config's signer would lose it.
    config: u64,
}

impl Baseline {
    pub fn of(status: &Status) -> Self {
        let unwell = status.services.iter().filter(|(_, service)| !service.state.is_healthy());
        Self {
            unwell: unwell.map(|(name, _)| name).chain(status.failures.keys()).cloned().collect(),
            storage_was_closed: status.storage.state != VolumeState::Mounted,
            had_address: !status.network.addresses.is_empty(),
            was_in_cluster: status.update.in_cluster,
            config: if status.config.on_trial { 0 } else { status.config.serial },
        }
    }

    /// The first thing that is worse than it was. It goes on the ESP, so it quotes no service's output.
    pub fn shortfall(&self, status: &Status, has_roles: bool) -> Option<String> {
        let is_open = status.storage.state == VolumeState::Mounted;
        let is_well =
            |name: &str| status.services.get(name).is_some_and(|service| service.state.is_healthy());
        if !is_open && !self.storage_was_closed {
            Some(format!("/var is {}", status.storage.state))
        } else if self.had_address && status.network.addresses.is_empty() {
            Some("the node has no address".into())
        } else if status.config.serial < self.config {
            Some("it does not take the node's config; sign that with an owner key that it lists".into())
        } else if !is_well(ROLE_MANAGER) {
            Some("the role manager does not run".into())
        } else if self.storage_was_closed {
            // No role ran, so nothing is known of any.
            None
        } else if let Some(name) =
            status.services.keys().find(|name| !is_well(name) && !self.unwell.contains(*name))
        {
            Some(format!("the service {name} is not healthy"))
        } else if status.failures.contains_key("config") && !self.unwell.contains("config") {
            Some("it lacks a role that the node's config names".into())
        } else if !has_roles {
            Some("the node's roles have not started".into())
        } else {
            (self.was_in_cluster && !status.update.in_cluster)
                .then(|| "the node has not rejoined its cluster".into())
        }
    }
}

#[cfg(test)]
mod tests {
    use ashlar_formats::status::{ServiceState, ServiceStatus};

    use super::*;

    #[test]
    fn a_fault_counts_against_a_version_only_if_it_is_new() {
        let mut well = Status::default();
        (well.storage.state, well.update.in_cluster, well.config.serial) = (VolumeState::Mounted, true, 5);
        well.network.addresses.push([10, 0, 0, 1].into());
        let healthy = ServiceStatus { state: ServiceState::Healthy, ..ServiceStatus::default() };
        well.services = [ROLE_MANAGER, "web"].map(|name| (name.into(), healthy.clone())).into();
        type Fault = fn(&mut Status);
        let faults: [(Fault, &str); 5] = [
            (|status| status.storage.state = VolumeState::Locked, "/var is"),
            (|status| status.network.addresses.clear(), "no address"),
            (|status| status.config.serial = 0, "config"),
            (|status| drop(status.services.insert("web".into(), ServiceStatus::default())), "web"),
            (|status| status.update.in_cluster = false, "cluster"),
        ];
        for (fault, said) in faults {
            let mut unwell = well.clone();
            fault(&mut unwell);
            assert!(Baseline::of(&well).shortfall(&unwell, true).unwrap().contains(said), "{said}");
            assert_eq!(
                [&unwell, &well].map(|now| Baseline::of(&unwell).shortfall(now, true)),
                [None, None],
                "{said}"
            );
        }
        assert!(Baseline::of(&well).shortfall(&well, false).is_some());
    }
}
