//! Kubernetes in the cluster's records: subnets, drains, settings and bundles. Pure functions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ashlar_api::bundle::{pack, unpack};
use ashlar_api::prost::Message;
use ashlar_api::v1::{Bundle, NodeRecord, ObjectName};
use ashlar_formats::cluster::KUBERNETES_CONTROLLER;
use ashlar_formats::kubernetes::{Settings, WORKER};
use ashlar_formats::text::{NAME_RULE, counted, is_name};
use ashlar_formats::units::as_u32;
use sha2::{Digest, Sha256};

use crate::curator::records::{Change, Edit, Records, address_of};
use crate::curator::rules::{Ruling, has_role, refuse};

const MAX_BUNDLES: usize = 32;

/// A node that has lost the role goes on as a worker until it is drained.
pub fn is_worker(node: &NodeRecord) -> bool {
    has_role(node, WORKER) || node.drain.is_some_and(|drain| drain.leaving)
}

fn takes_part(node: &NodeRecord) -> bool {
    is_worker(node) || has_role(node, KUBERNETES_CONTROLLER)
}

/// The next thing that follows from the records by itself, if there is one.
pub fn settle(records: &Records, now: u64) -> Change {
    if let Some(verdict) = super::trials::judge(records, now) {
        return verdict;
    }
    let settings = &records.kubernetes;
    let mut free = None;
    for old in records.nodes.values().filter(|node| takes_part(node) || node.pod_subnet != 0) {
        let changed = |edit: &dyn Fn(&mut NodeRecord), event| {
            let mut node = NodeRecord::clone(old);
            edit(&mut node);
            Change { edits: vec![Edit::Node(node.into())], event }
        };
        let leaving_since = old.drain.filter(|drain| drain.leaving).map(|drain| drain.since);
        if leaving_since == Some(0) {
            return changed(&|node| node.drain.get_or_insert_default().since = now, None);
        }
        if leaving_since.is_some_and(|since| now.abs_diff(since) > settings.drain_timeout.0.as_secs()) {
            let event =
                format!("{} was not drained within {}; its pods are stopped", old.id, settings.drain_timeout);
            return changed(&|node| node.drain = None, Some(event));
        }
        if !takes_part(old) {
            return changed(&|node| (node.pod_subnet, node.label_collisions) = (0, Vec::new()), None);
        }
        if old.pod_subnet == 0 {
            let free = *free.get_or_insert_with(|| {
                let taken: BTreeSet<_> = records.nodes.values().map(|node| node.pod_subnet).collect();
                (1..)
                    .find(|number| !taken.contains(number))
                    .filter(|number| settings.pod_subnet(*number).is_some())
            });
            if let Some(number) = free {
                return changed(&|node| node.pod_subnet = number, None);
            }
        }
    }
    Change::default()
}

/// Whether the pod range has room for `node` too.
pub fn check_room(records: &Records, node: &NodeRecord) -> Ruling<()> {
    let others = records.nodes.values().filter(|other| other.id != node.id && takes_part(other));
    if takes_part(node) && records.kubernetes.pod_subnet(as_u32(others.count()) + 1).is_none() {
        return refuse("kubernetes.pod_range has no /24 left for another node; widen it");
    }
    Ok(())
}

pub fn change_settings(records: &Records, values: &BTreeMap<String, String>) -> Ruling<Settings> {
    let latest = records.running_trial().map(|trial| Settings::stored(&trial.values));
    let old = &records.kubernetes;
    let new = latest.as_ref().unwrap_or(old).changed(values).or_else(refuse)?;
    let is_taken = |node: &&Arc<NodeRecord>| {
        address_of(node).parse().is_ok_and(|address| new.is_virtual(address) && !old.is_virtual(address))
    };
    if let Some(node) = records.nodes.values().find(is_taken) {
        return refuse(format!(
            "{} is the address of {}; give addresses that are free",
            address_of(node),
            node.id
        ));
    }
    if new.service_range != old.service_range {
        return refuse(
            "kubernetes.service_range is fixed when a cluster is founded; give it in [cluster.bootstrap.kubernetes]",
        );
    }
    // Every node keeps its subnet if the range only grows at its end.
    let only_grows =
        new.pod_range.network() == old.pod_range.network() && new.pod_range.contains(&old.pod_range);
    if let Some(worker) = records.nodes.values().find(|node| is_worker(node))
        && (new.wireguard != old.wireguard || !only_grows)
    {
        return refuse(format!(
            "{} may have pods on the network as it is; take the role {WORKER} from every node first",
            worker.id
        ));
    }
    if records.nodes.values().any(|node| node.pod_subnet != 0 && new.pod_subnet(node.pod_subnet).is_none()) {
        return refuse(
            "that kubernetes.pod_range is too small for the nodes that there are; give a wider one",
        );
    }
    Ok(new)
}

/// Stores a bundle, or marks it as removed: it goes once its objects have.
pub fn put_bundle(records: &Records, asked: &Bundle) -> Ruling<Change> {
    let (name, old) = (&asked.name, records.bundles.get(&asked.name));
    if !is_name(name) {
        return refuse(format!("{name:?} cannot name a bundle; {NAME_RULE}"));
    }
    if old.is_none() && asked.removed {
        return refuse(format!("there is no bundle {name:?}; see `ashlar cluster bundles`"));
    }
    if old.is_none() && records.bundles.len() >= MAX_BUNDLES {
        return refuse(format!("a cluster has at most {MAX_BUNDLES} bundles; merge or remove some"));
    }
    let documents = unpack(&asked.documents).or_else(refuse)?;
    let objects: Vec<_> = documents.iter().map(|document| ObjectName::of(&document.object)).collect();
    let mut event = match asked.removed {
        true => format!("removed the bundle {name}"),
        false => format!("stored the bundle {name}, of {}", counted(documents.len(), "object")),
    };

    let mut edits = Vec::new();
    for other in records.bundles.values().filter(|other| other.name != *name) {
        let Some((document, object)) =
            documents.iter().zip(&objects).find(|(_, it)| is_among(&other.objects, it))
        else {
            continue;
        };
        if !asked.move_objects {
            return refuse(format!(
                "{}: {object} is in the bundle {}; give --move to take it over",
                document.place, other.name
            ));
        }
        let mut left = unpack(&other.documents).or_else(refuse)?;
        left.retain(|document| !is_among(&objects, &ObjectName::of(&document.object)));
        event +=
            &format!("; took {} from {}", counted(other.objects.len() - left.len(), "object"), other.name);
        let objects = left.iter().map(|document| ObjectName::of(&document.object)).collect();
        edits.push(Edit::Bundle(sealed(Bundle {
            documents: pack(&left).or_else(refuse)?,
            objects,
            ..(**other).clone()
        })));
    }

    let is_dropped = |object: &&ObjectName| holds_data(object) && !is_among(&objects, object);
    let dropped: Vec<_> = old.iter().flat_map(|old| &old.objects).filter(is_dropped).cloned().collect();
    let mut doomed: Vec<_> = old.iter().flat_map(|old| &old.doomed).filter(is_dropped).cloned().collect();
    if let Some(first) = dropped.first() {
        let more = if dropped.len() > 1 { format!(" and {} more", dropped.len() - 1) } else { String::new() };
        event += &match asked.delete_data {
            true => format!("; deleting {first}{more}, with all the data"),
            false => format!("; left {first}{more} in place, as only --delete-data deletes what holds data"),
        };
    }
    // Leave to delete holds only for as long as every version gives it.
    doomed.extend(dropped);
    doomed.retain(|_| asked.delete_data);
    let bundle = sealed(Bundle { objects, doomed, delete_data: false, move_objects: false, ..asked.clone() });
    if old.is_some_and(|old| **old == bundle) {
        return Ok(Change::default());
    }
    edits.push(Edit::Bundle(bundle));
    Ok(Change { edits, event: Some(event) })
}

fn sealed(mut bundle: Bundle) -> Bundle {
    bundle.digest.clear();
    bundle.digest = Sha256::digest(bundle.encode_to_vec())[..16].into();
    bundle
}

pub fn is_among(list: &[ObjectName], object: &ObjectName) -> bool {
    list.iter().any(|it| it.identity() == object.identity())
}

/// Whether deleting it deletes more than its document could bring back.
pub fn holds_data(object: &ObjectName) -> bool {
    ["Namespace", "CustomResourceDefinition", "PersistentVolumeClaim", "PersistentVolume"]
        .contains(&&*object.kind)
}

#[cfg(test)]
mod tests {
    use ashlar_api::v1::node_change::Change as NodeRequest;
    use ashlar_api::v1::{Names, NodeState, Report};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::curator::rules::tests::try_change;

    fn id(number: u8) -> String {
        format!("node-{number:016x}")
    }

    /// Six nodes, and room for four.
    fn cluster() -> Records {
        let mut records = Records::default();
        let range = [("kubernetes.pod_range".into(), "10.244.0.0/22".into())].into();
        let mut edits = vec![Edit::Kubernetes(Settings::default().changed(&range).unwrap().into())];
        let report = Some(Report { available_roles: vec![WORKER.into()], ..Report::default() });
        let node = NodeRecord { state: NodeState::Up.into(), report, ..NodeRecord::default() };
        edits.extend((0..6).map(|number| Edit::Node(NodeRecord { id: id(number), ..node.clone() }.into())));
        records.apply(&Change { edits, event: None });
        records
    }

    fn request(records: &mut Records, number: u8, works: bool, now: u64) {
        let names = Names { names: vec![WORKER.into()] };
        let request = if works { NodeRequest::AddRoles(names) } else { NodeRequest::RemoveRoles(names) };
        records.apply(&try_change(records, &id(number), &request, &BTreeSet::new()).unwrap_or_default());
        (0..20).for_each(|_| records.apply(&settle(records, now)));
    }

    #[test]
    fn a_worker_that_is_never_drained_leaves_after_the_timeout() {
        let mut records = cluster();
        for (works, now, is_still) in
            [(true, 1, true), (false, 1000, true), (false, 1300, true), (false, 1301, false)]
        {
            request(&mut records, 0, works, now);
            assert_eq!(is_worker(&records.nodes[&id(0)]), is_still, "{now}");
        }
    }

    #[test]
    fn the_network_moves_only_without_workers() {
        let mut records = cluster();
        let may = |records: &Records, key: &str, value: &str| {
            change_settings(records, &[(format!("kubernetes.{key}"), value.into())].into()).is_ok()
        };
        assert!(may(&records, "pod_range", "10.8.0.0/16") && may(&records, "network", "none"));
        request(&mut records, 0, true, 1);
        assert!(!may(&records, "pod_range", "10.8.0.0/16") && !may(&records, "network", "none"));
        assert!(
            may(&records, "pod_range", "10.244.0.0/14") && !may(&records, "service_range", "10.9.0.0/16")
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn each_worker_has_a_subnet_of_its_own(steps in prop::collection::vec((0..6u8, any::<bool>()), 0..30)) {
            let mut records = cluster();
            for (step, (number, works)) in (1..).zip(steps) {
                request(&mut records, number, works, 100 * step);
                let mut subnets = BTreeSet::new();
                for node in records.nodes.values() {
                    let subnet = records.kubernetes.pod_subnet(node.pod_subnet);
                    prop_assert_eq!(subnet.is_some_and(|subnet| subnets.insert(subnet)), is_worker(node));
                }
                prop_assert!(settle(&records, 100 * step).edits.is_empty());
            }
        }
    }

    fn bundle(name: &str, objects: &[(&str, &str)]) -> Bundle {
        let document = |(kind, name): &(&str, &str)| ashlar_api::bundle::Document {
            place: "a.yaml:1".into(),
            object: serde_json::json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}}),
        };
        Bundle {
            name: name.into(),
            documents: pack(&Vec::from_iter(objects.iter().map(document))).unwrap(),
            ..Bundle::default()
        }
    }

    #[test]
    fn what_holds_data_is_doomed_only_by_the_version_that_asks() {
        let (mut records, all) = (
            Records::default(),
            [("Namespace", "shop"), ("PersistentVolumeClaim", "db"), ("Service", "web")],
        );
        let mut put = |objects, delete_data| {
            let change = put_bundle(&records, &Bundle { delete_data, ..bundle("shop", objects) }).unwrap();
            records.apply(&change);
            (records.bundles["shop"].doomed.len(), change.event.unwrap_or_default().contains("in place"))
        };
        assert_eq!(
            [put(&all, true), put(&all[2..], false), put(&all[2..], true)],
            [(0, false), (0, true), (0, false)]
        );
        assert_eq!(
            [put(&all, false), put(&all[2..], true), put(&all[2..], true)],
            [(0, false), (2, false), (2, false)]
        );
    }

    #[test]
    fn an_object_moves_between_bundles_in_one_change() {
        let mut records = Records::default();
        records.apply(
            &put_bundle(&records, &bundle("old", &[("Namespace", "shop"), ("Service", "web")])).unwrap(),
        );
        let new = bundle("new", &[("Namespace", "shop")]);
        assert!(put_bundle(&records, &new).unwrap_err().message().contains("--move"));
        records.apply(&put_bundle(&records, &Bundle { move_objects: true, ..new }).unwrap());
        let kinds = |name: &str| {
            Vec::from_iter(
                unpack(&records.bundles[name].documents)
                    .unwrap()
                    .iter()
                    .map(|it| ObjectName::of(&it.object).kind),
            )
        };
        assert_eq!([kinds("old"), kinds("new")], [["Service"], ["Namespace"]]);
    }
}
