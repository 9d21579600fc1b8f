//! Whether a node may leave or go down, by the rule that all such changes share. Pure functions.
//!
//! A lease in the records names the one consensus member that may be down on purpose. Until it lapses, that member
//! counts as down for everyone else, even while it still answers.

use std::collections::BTreeSet;

use ashlar_api::v1::node_change::Change as NodeRequest;
use ashlar_api::v1::{Disruption, Lease, Leave, NodeChange, NodeRecord};
use ashlar_formats::cluster::CONSENSUS_MEMBER;
use ashlar_formats::impact::{self, Departure, Effect, Harm, Impact, Membership, Quorum};

use super::records::{Change, Edit, Records};
use super::rules::{Ruling, find, has_role};

/// In seconds. It outlasts a member's shutdown, after which etcd itself shows the member to be down.
const LEASE_TIME: u64 = 180;

/// What is so now, beyond the records.
#[derive(Default)]
pub struct Facts {
    pub quorum: Quorum,
    /// The nodes whose heartbeats are heard.
    pub running: BTreeSet<String>,
    /// Seconds since 1970.
    pub now: u64,
}

impl Facts {
    fn holder<'a>(&self, records: &'a Records) -> Option<&'a str> {
        let lease = records.lease.as_ref().filter(|lease| self.now.abs_diff(lease.renewed) < LEASE_TIME)?;
        records.nodes.contains_key(&lease.node).then_some(&lease.node)
    }

    /// Without the members that are on their way out.
    fn quorum(&self, records: &Records, departure: Departure) -> Quorum {
        let stays = |id: &String| records.nodes.get(id).is_some_and(|node| has_role(node, CONSENSUS_MEMBER));
        let mut quorum = self.quorum.clone();
        quorum.serving.retain(|id| stays(id) && self.holder(records) != Some(id));
        if !matches!(departure, Departure::Reboot | Departure::Reset) {
            quorum.voters.retain(stays);
        }
        quorum
    }
}

/// What it would do to turn `before` into `after`, as `asked` wants.
pub fn of_change(
    records: &Records,
    before: &NodeRecord,
    after: &NodeRecord,
    asked: &NodeChange,
    facts: &Facts,
) -> Impact {
    let report = before.report.clone().unwrap_or_default();
    let departure = match asked.change {
        Some(NodeRequest::Decommission(_)) => Departure::Decommission {
            disks: report.disks.as_ref().map(|disks| &disks.names[..]),
            wipe_disks: asked.wipe_disks,
        },
        Some(NodeRequest::Delete(_)) => {
            Departure::Delete { is_running: facts.running.contains(&before.id), is_wiped: report.wiped }
        }
        _ => Departure::Roles,
    };
    let roles: Vec<_> = before.roles.iter().filter(|role| !has_role(after, role)).cloned().collect();
    let quorum = roles.iter().any(|role| role == CONSENSUS_MEMBER).then(|| facts.quorum(records, departure));
    let change = Membership {
        node: &before.id,
        departure,
        roles: &roles,
        quorum: quorum.as_ref(),
        force: asked.force,
    };
    impact::assess(&impact::Change::Membership(change))
}

/// What it would do to the local volumes of `node` if that left Kubernetes.
pub fn of_volumes(node: &NodeRecord, asked: &NodeChange) -> Option<Effect> {
    let (id, names) = (&node.id, node.volumes.join(","));
    let (harm, what) = match asked.change {
        _ if names.is_empty() => return None,
        Some(NodeRequest::Decommission(_)) => {
            (Harm::Destroys, format!("the volume {names} on {id} would be lost"))
        }
        _ => (Harm::Hides, format!("no pod could reach the volume {names}, which is only on {id}")),
    };
    let is_meant = node.volumes.iter().all(|name| asked.give_up_volumes.contains(name));
    let cure = format!("move the data and delete the claim, or give --give-up-volumes {names}");
    Some(Effect { harm, what, cure: (!is_meant).then_some(cure) })
}

/// Whether a node may go down while it keeps its connection, and the change to the lease that follows.
pub fn disrupt(
    records: &Records,
    asked: &Disruption,
    departure: Departure,
    facts: &Facts,
) -> Ruling<(Leave, Change)> {
    let (id, holder) = (&find(records, &asked.node)?.id, facts.holder(records));
    let set = |lease| Change { edits: vec![Edit::Lease(lease)], event: None };
    if asked.release {
        return Ok((Leave::default(), if holder == Some(id) { set(None) } else { Change::default() }));
    }
    let votes = facts.quorum.voters.contains(id);
    if let Some(other) = holder.filter(|holder| votes && holder != id) {
        return Ok((Leave { held_by: other.into(), impact: None }, Change::default()));
    }
    let quorum = facts.quorum(records, departure);
    let change =
        Membership { node: id, departure, roles: &[], quorum: Some(&quorum), force: asked.allow_outage };
    let impact = impact::assess(&impact::Change::Membership(change));
    let takes = votes && !asked.dry_run && impact.check().is_ok();
    let change =
        if takes { set(Some(Lease { node: id.clone(), renewed: facts.now })) } else { Change::default() };
    Ok((Leave { held_by: String::new(), impact: Some(impact.into()) }, change))
}

#[cfg(test)]
mod tests {
    use ashlar_api::v1::Names;

    use super::*;
    use crate::curator::rules::tests::{cluster, id, try_change};

    #[test]
    fn one_member_at_a_time_may_be_down() {
        let (mut records, all) = (cluster(3), BTreeSet::from([0, 1, 2].map(id)));
        let ask = |records: &mut Records, n: usize, release: bool, now: u64, serving: &BTreeSet<String>| {
            let facts = Facts {
                quorum: Quorum { voters: all.clone(), serving: serving.clone() },
                now,
                ..Facts::default()
            };
            let asked = Disruption { node: id(n), release, ..Disruption::default() };
            let (leave, change) = disrupt(records, &asked, Departure::Reboot, &facts).unwrap();
            records.apply(&change);
            leave.held_by.is_empty() && Impact::from(leave.impact.unwrap_or_default()).check().is_ok()
        };
        assert!(!ask(&mut records, 0, false, 0, &[0, 1].map(id).into()), "the third has not rejoined");
        assert!(ask(&mut records, 0, false, 0, &all) && ask(&mut records, 0, false, 100, &all));
        assert!(!ask(&mut records, 1, false, 200, &all) && ask(&mut records, 4, false, 200, &all));
        let remove = NodeRequest::RemoveRoles(Names { names: vec![CONSENSUS_MEMBER.into()] });
        assert!(try_change(&records, &id(1), &remove, &all).is_err(), "the holder counts as down");

        ask(&mut records, 0, true, 200, &all);
        assert!(ask(&mut records, 1, false, 200, &all));
        assert!(ask(&mut records, 2, false, 200 + LEASE_TIME, &all), "a lease that no one renews lapses");
    }
}
