//! What an operator may do to a node. Pure functions: from the records and a request, to a change or a refusal.
//!
//! Always true afterwards: a controller is a consensus member; a role is in its node's image; and the voters
//! that stay are at least one, with a majority alive. Asking for what is so already changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use ashlar_api::tonic::Status;
use ashlar_api::v1::node_change::Change as NodeRequest;
use ashlar_api::v1::{Drain, NodeChange, NodeRecord, NodeState};
use ashlar_formats::cluster::{CONSENSUS_MEMBER, KUBERNETES_CONTROLLER, MAX_LABELS, begins_id, check_label};
use ashlar_formats::impact::Impact;
use ashlar_formats::kubernetes::{PREFIX, WORKER};
use ashlar_formats::signed::PublicKey;

use super::departures::{self, Facts};
use super::kubernetes::rules::{self as kubernetes, check_room, is_worker};
use super::kubernetes::trials;
use super::records::{Change, Edit, Records, hostname_of};

/// More voters only make etcd slower.
const MAX_MEMBERS: usize = 7;

pub type Ruling<T> = Result<T, Status>;

pub fn refuse<T>(why: impl Into<String>) -> Ruling<T> {
    Err(Status::failed_precondition(why))
}

pub fn has_role(node: &NodeRecord, role: &str) -> bool {
    node.roles.iter().any(|held| held == role)
}

pub fn is_voter(node: &NodeRecord) -> bool {
    node.seat.as_ref().is_some_and(|seat| seat.voter)
}

pub fn find<'a>(records: &'a Records, name: &str) -> Ruling<&'a NodeRecord> {
    let name = name.trim().to_ascii_lowercase();
    let nodes = || records.nodes.values().map(AsRef::as_ref);
    let mut found: Vec<&NodeRecord> =
        nodes().filter(|node| begins_id(&name) && node.id.starts_with(&name)).collect();
    if !begins_id(&name) {
        found.extend(nodes().filter(|node| hostname_of(node).eq_ignore_ascii_case(&name)));
    }
    match found[..] {
        [node] => Ok(node),
        [] => Err(Status::not_found(format!("there is no node {name:?}; see `ashlar cluster nodes`"))),
        [first, second, ..] => {
            refuse(format!("{name:?} could be {} or {}; give the whole id", first.id, second.id))
        }
    }
}

pub fn check_labels(labels: &BTreeMap<String, String>) -> Ruling<()> {
    if labels.len() > MAX_LABELS {
        return refuse(format!("a node has at most {MAX_LABELS} labels"));
    }
    labels.iter().try_for_each(|(key, value)| check_label(key, value)).or_else(refuse)
}

/// Checks `node` as it would be once it has `added`.
pub fn check_roles(records: &Records, node: &NodeRecord, added: &[String]) -> Ruling<()> {
    let available = node.report.as_ref().map_or(&[][..], |report| &report.available_roles);
    if let Some(role) = added.iter().find(|role| !available.contains(role)) {
        return refuse(format!(
            "{} cannot run the role {role:?}; it can run: {}",
            node.id,
            available.join(", ")
        ));
    }
    if has_role(node, KUBERNETES_CONTROLLER) && !has_role(node, CONSENSUS_MEMBER) {
        return refuse(format!(
            "a {KUBERNETES_CONTROLLER} must be a {CONSENSUS_MEMBER} too; add or remove them together"
        ));
    }
    let others =
        records.nodes.values().filter(|other| other.id != node.id && has_role(other, CONSENSUS_MEMBER));
    if added.iter().any(|role| role == CONSENSUS_MEMBER) && others.count() >= MAX_MEMBERS {
        return refuse(format!("a cluster has at most {MAX_MEMBERS} consensus members; remove one first"));
    }
    if added.is_empty() { Ok(()) } else { check_room(records, node) }
}

/// `running` has the nodes that could try them.
pub fn change_settings(
    records: &Records,
    values: &BTreeMap<String, String>,
    running: &BTreeSet<String>,
    now: u64,
) -> Ruling<Change> {
    let (theirs, ours) =
        values.clone().into_iter().partition(|(key, _)| key.to_ascii_lowercase().starts_with(PREFIX));
    let (own, kubernetes) =
        (records.settings.changed(&ours).or_else(refuse)?, kubernetes::change_settings(records, &theirs)?);
    let old = records.running_trial().map_or_else(|| records.kubernetes.given(true), |it| it.values.clone());
    let new = kubernetes.given(true);
    let mut changed = own.values();
    changed.retain(|key, value| records.settings.values()[key] != *value);
    let shown = kubernetes.shown();
    let differing = old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key));
    changed.extend(differing.map(|key| (key.clone(), shown.get(key).cloned().unwrap_or_default())));
    if changed.is_empty() {
        return Ok(Change::default());
    }
    let changed: Vec<_> = changed.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let (mut edits, nodes) =
        if old == new { Default::default() } else { trials::begin(records, kubernetes, running, now) };
    edits.push(Edit::Settings(own));
    let first = if nodes.is_empty() { String::new() } else { format!(", first on {}", nodes.join(" and ")) };
    Ok(Change { edits, event: Some(format!("set {}{first}", changed.join(", "))) })
}

pub fn change_node(records: &Records, asked: &NodeChange, facts: &Facts) -> Ruling<Change> {
    let (change, impact) = assess(records, asked, facts)?;
    impact.check().map(|()| change).or_else(|refusal| refuse(refusal.to_string()))
}

/// The change that `asked` comes to, and what that would do.
pub fn assess(records: &Records, asked: &NodeChange, facts: &Facts) -> Ruling<(Change, Impact)> {
    let (name, request) = (&asked.node, asked.change.as_ref());
    let request =
        request.ok_or_else(|| Status::invalid_argument("this curator does not know that change"))?;
    if matches!(request, NodeRequest::Delete(_)) && records.deleted.contains(name) {
        return Ok(Default::default());
    }
    let before = find(records, name)?;
    let (mut node, id) = (before.clone(), &before.id);
    let list = |names: &[String]| names.join(", ");
    let event = match request {
        NodeRequest::Approve(_) | NodeRequest::AddRoles(_) if node.state() == NodeState::Decommissioned => {
            return refuse(format!("{id} is decommissioned; delete it, and let the machine join again"));
        }
        NodeRequest::Approve(fingerprint) => {
            let key = node.key[..]
                .try_into()
                .map(PublicKey)
                .map_err(|_| Status::data_loss("the node's key is damaged"))?;
            if key.fingerprint() != *fingerprint {
                return refuse(format!("the key of {id} is {}, not {fingerprint}", key.fingerprint()));
            }
            node.set_state(node.state().max(NodeState::Approved));
            format!("approved {id}")
        }
        NodeRequest::AddRoles(roles) => {
            node.roles =
                node.roles.iter().chain(&roles.names).cloned().collect::<BTreeSet<_>>().into_iter().collect();
            check_roles(records, &node, &roles.names)?;
            format!("gave {id} the role {}", list(&roles.names))
        }
        NodeRequest::RemoveRoles(roles) => {
            let available = node.report.as_ref().map_or(&[][..], |report| &report.available_roles);
            if let Some(role) =
                roles.names.iter().find(|role| !has_role(&node, role) && !available.contains(role))
            {
                return refuse(format!("{id} has no role {role:?}; it has: {}", list(&node.roles)));
            }
            node.roles.retain(|role| !roles.names.contains(role));
            check_roles(records, &node, &[])?;
            format!("took the role {} from {id}", list(&roles.names))
        }
        NodeRequest::SetLabels(set) => {
            node.labels.extend(set.labels.clone());
            check_labels(&node.labels)?;
            format!(
                "labelled {id} {}",
                list(&set.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>())
            )
        }
        NodeRequest::RemoveLabels(keys) => {
            node.labels.retain(|key, _| !keys.names.contains(key));
            format!("took the label {} from {id}", list(&keys.names))
        }
        NodeRequest::Decommission(_) if node.state() == NodeState::New => {
            return refuse(format!(
                "{id} was never approved, so it is not the cluster's to wipe; delete it instead"
            ));
        }
        NodeRequest::Decommission(_) => {
            node.roles.clear();
            node.set_state(NodeState::Decommissioned);
            node.wipe_disks = asked.wipe_disks == Some(true);
            format!("decommissioned {id}")
        }
        NodeRequest::Delete(_) => {
            node.roles.clear();
            format!("deleted {id}")
        }
        // One that is leaving is being drained already.
        NodeRequest::Drain(_) if !has_role(&node, WORKER) => return Ok(Default::default()),
        NodeRequest::Drain(wanted) => {
            node.drain = wanted.then(|| node.drain.unwrap_or_default());
            if *wanted { format!("began to drain {id}") } else { format!("let pods back on {id}") }
        }
    };
    if has_role(before, WORKER) != has_role(&node, WORKER) {
        node.drain = (is_worker(before) && !has_role(&node, WORKER))
            .then(|| Drain { leaving: true, ..Drain::default() });
    }
    let mut impact = departures::of_change(records, before, &node, asked, facts);
    let is_for_good = matches!(request, NodeRequest::Decommission(_) | NodeRequest::Delete(_));
    if is_for_good || has_role(before, WORKER) && !has_role(&node, WORKER) {
        impact.effects.extend(departures::of_volumes(before, asked));
    }
    node.volumes.retain(|_| !is_for_good);
    let change = match request {
        // It would at once be cut off from the others, while etcd still counted on its vote.
        NodeRequest::Delete(_) if before.seat.is_some() && facts.quorum.serving.contains(id) => {
            return refuse(format!(
                "{id} is a running member of etcd; remove its {CONSENSUS_MEMBER} role, and let it leave, first"
            ));
        }
        NodeRequest::Delete(_) => Change::of(Edit::DeleteNode(id.clone()), event),
        _ if node == *before => Change::default(),
        _ => Change::node(node, event),
    };
    Ok((change, impact))
}

#[cfg(test)]
pub mod tests {
    use ashlar_api::v1::{Names, Nothing, Report, Seat};
    use proptest::prelude::*;

    use super::*;

    const ROLES: [&str; 4] = [CONSENSUS_MEMBER, KUBERNETES_CONTROLLER, "web", "only-in-a-newer-image"];

    pub fn id(n: usize) -> String {
        format!("node-{n:04}")
    }

    /// Five nodes that are up, of which the first `voters` vote.
    pub fn cluster(voters: usize) -> Records {
        let mut records = Records::default();
        for n in 0..5 {
            let available_roles = ROLES[..3].iter().map(|role| (*role).into()).collect();
            let mut node =
                NodeRecord { id: id(n), key: vec![0; 32], state: NodeState::Up.into(), ..Default::default() };
            node.report =
                Some(Report { hostname: format!("host{}", n / 2), available_roles, ..Default::default() });
            if n < voters {
                node.roles = vec![CONSENSUS_MEMBER.into()];
                node.seat = Some(Seat { member_id: n as u64, voter: true, ..Default::default() });
            }
            records.apply(&Change::node(node, String::new()));
        }
        records
    }

    /// With etcd's voters as the records have them, and those that are `alive` serving.
    pub fn try_change(
        records: &Records,
        name: &str,
        request: &NodeRequest,
        alive: &BTreeSet<String>,
    ) -> Ruling<Change> {
        let voters =
            records.nodes.values().filter(|node| is_voter(node)).map(|node| node.id.clone()).collect();
        let facts = Facts {
            quorum: ashlar_formats::impact::Quorum { voters, serving: alive.clone() },
            ..Facts::default()
        };
        let asked = NodeChange {
            node: name.into(),
            change: Some(request.clone()),
            wipe_disks: Some(false),
            ..NodeChange::default()
        };
        change_node(records, &asked, &facts)
    }

    pub fn any_request() -> impl Strategy<Value = NodeRequest> {
        let roles = || {
            prop::sample::subsequence(&ROLES[..], 1..3)
                .prop_map(|roles| Names { names: roles.into_iter().map(Into::into).collect() })
        };
        prop_oneof![
            4 => roles().prop_map(NodeRequest::AddRoles),
            4 => roles().prop_map(NodeRequest::RemoveRoles),
            1 => Just(NodeRequest::Decommission(Nothing {})),
            1 => Just(NodeRequest::Delete(Nothing {})),
        ]
    }

    #[test]
    fn a_refusal_names_the_cure() {
        let names = |role: &str| Names { names: vec![role.into()] };
        let alive = [id(0), id(1)].into();
        for (voters, name, request, cause) in [
            (1, id(0), NodeRequest::RemoveRoles(names(CONSENSUS_MEMBER)), "the last consensus member"),
            (3, id(0), NodeRequest::Decommission(Nothing {}), "bring back or remove node-0002 first"),
            (2, id(0), NodeRequest::Delete(Nothing {}), "a running member of etcd"),
            (1, id(4), NodeRequest::AddRoles(names(KUBERNETES_CONTROLLER)), "must be a consensus-member too"),
            (
                1,
                "HOST2".into(),
                NodeRequest::AddRoles(names("wbe")),
                "it can run: consensus-member, kubernetes-controller, web",
            ),
            (1, id(4), NodeRequest::RemoveRoles(names("wbe")), "has no role"),
            (1, id(4), NodeRequest::Approve("0000".into()), "not 0000"),
            (1, "host1".into(), NodeRequest::Delete(Nothing {}), "could be node-0002 or node-0003"),
            (1, String::new(), NodeRequest::Delete(Nothing {}), "there is no node"),
        ] {
            let refusal = try_change(&cluster(voters), &name, &request, &alive).unwrap_err();
            assert!(refusal.message().contains(cause), "{}", refusal.message());
        }
        assert!(
            try_change(&cluster(3), &id(2), &NodeRequest::Delete(Nothing {}), &alive).is_ok(),
            "a dead member can go"
        );
    }

    #[test]
    fn a_worker_leaves_only_if_each_of_its_volumes_is_given_up_by_name() {
        let mut records = cluster(1);
        let mut node = NodeRecord::clone(&records.nodes[&id(4)]);
        (node.roles, node.volumes) = (vec![WORKER.into()], vec!["shop/a".into(), "shop/b".into()]);
        records.apply(&Change::node(node, String::new()));
        let remove = NodeRequest::RemoveRoles(Names { names: vec![WORKER.into()] });
        for request in [remove, NodeRequest::Decommission(Nothing {}), NodeRequest::Delete(Nothing {})] {
            let ask = |names: &[&str]| {
                let asked = NodeChange {
                    node: id(4),
                    change: Some(request.clone()),
                    wipe_disks: Some(false),
                    force: true,
                    give_up_volumes: names.iter().map(ToString::to_string).collect(),
                };
                change_node(&records, &asked, &Facts::default())
            };
            assert!(ask(&["shop/a"]).unwrap_err().message().contains("--give-up-volumes shop/a,shop/b"));
            assert!(ask(&["shop/a", "shop/b"]).is_ok());
        }
    }

    proptest! {
        #[test]
        fn no_series_of_wishes_breaks_a_rule(voters in 1..=5usize, dead in 0..3usize, requests in prop::collection::vec((0..5usize, any_request()), 0..20)) {
            let mut records = cluster(voters);
            let alive: BTreeSet<_> = (dead.min((voters - 1) / 2)..voters).map(id).collect();
            for (n, request) in requests {
                let Ok(change) = try_change(&records, &id(n), &request, &alive) else { continue };
                records.apply(&change);
                prop_assert_eq!(try_change(&records, &id(n), &request, &alive).ok(), Some(Change::default()));
                let staying: Vec<_> = records.nodes.values().filter(|node| is_voter(node) && has_role(node, CONSENSUS_MEMBER)).collect();
                prop_assert!(2 * staying.iter().filter(|node| alive.contains(&node.id)).count() > staying.len());
                for node in records.nodes.values() {
                    prop_assert!(!has_role(node, KUBERNETES_CONTROLLER) || has_role(node, CONSENSUS_MEMBER));
                    prop_assert!(!has_role(node, ROLES[3]));
                    prop_assert!(node.state() != NodeState::Decommissioned || node.roles.is_empty());
                }
            }
        }
    }
}
