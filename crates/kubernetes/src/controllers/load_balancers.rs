//! Gives each LoadBalancer Service an address of the cluster's range, and a worker that holds it.
//!
//! Both are in the Service's status, which the workers watch. Neither changes while it is still good.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use anyhow::Result;
use ashlar_api::access::date;
use ashlar_cluster::curator::{Curator, now, plain};
use ashlar_formats::kubernetes::AddressRange;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::nodes::Node;
use super::{PAUSE, REST, unless_refused, warn};
use crate::client::{Client, Key, Listed, Method, Mirror, items, snapshot, text};

/// Its message is the node's name.
const CONDITION: &str = "ashlar/Announced";
const EXCLUDED_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub address: Ipv4Addr,
    /// Empty while no worker can hold it.
    pub node: String,
}

#[derive(Clone, Default, PartialEq)]
pub struct Service {
    uid: String,
    /// It is a LoadBalancer, and names no other implementation.
    is_ours: bool,
    /// Something else has given it an address.
    is_served: bool,
    /// Its `loadBalancerIP`.
    asked: String,
    /// Its traffic may not cross to another node.
    is_local: bool,
    /// It has our condition, which outlasts its address when its type changes.
    is_marked: bool,
    pub place: Option<Place>,
}

impl Service {
    pub fn of(object: &Value) -> Self {
        let condition = items(object, "/status/conditions").iter().find(|it| it["type"] == CONDITION);
        let address = text(object, "/status/loadBalancer/ingress/0/ip").parse().ok();
        Self {
            uid: text(object, "/metadata/uid").into(),
            is_ours: object["spec"]["type"] == "LoadBalancer"
                && object["spec"]["loadBalancerClass"].is_null(),
            is_served: condition.is_none() && !items(object, "/status/loadBalancer/ingress").is_empty(),
            is_marked: condition.is_some(),
            asked: text(object, "/spec/loadBalancerIP").into(),
            is_local: object["spec"]["externalTrafficPolicy"] == "Local",
            place: address
                .zip(condition)
                .map(|(address, it)| Place { address, node: text(it, "/message").into() }),
        }
    }
}

/// An EndpointSlice: its Service, and the nodes of its ready endpoints.
#[derive(Clone, PartialEq)]
struct Slice(String, BTreeSet<String>);

impl Slice {
    fn of(object: &Value) -> Self {
        let ready = items(object, "/endpoints").iter().filter(|it| it["conditions"]["ready"] != false);
        let service = text(object, "/metadata/labels/kubernetes.io~1service-name");
        Self(service.into(), ready.map(|it| text(it, "/nodeName").into()).collect())
    }
}

/// The address of each Service that is ours to serve, or why it has none.
fn allocate(
    services: &Listed<Service>,
    range: Option<AddressRange>,
) -> BTreeMap<&Key, Result<Ipv4Addr, String>> {
    let ours = || services.iter().filter(|(_, service)| service.is_ours && !service.is_served);
    let Some(range) = range else {
        let why = "the cluster has no addresses for it; give some with `ashlar cluster config set kubernetes.load_balancer_range=FIRST-LAST`";
        return ours().map(|(key, _)| (key, Err(why.into()))).collect();
    };
    let (mut given, mut taken) = (BTreeMap::new(), BTreeSet::new());
    for (key, Service { place, asked, .. }) in ours() {
        let kept = place
            .as_ref()
            .map(|place| place.address)
            .filter(|it| asked.is_empty() || asked.parse() == Ok(*it));
        given.extend(kept.filter(|it| range.contains(*it) && taken.insert(*it)).map(|it| (key, Ok(it))));
    }
    for (key, Service { asked, .. }) in ours().filter(|(_, service)| !service.asked.is_empty()) {
        given.entry(key).or_insert_with(|| {
            let free = asked.parse().ok().filter(|it| range.contains(*it) && taken.insert(*it));
            free.ok_or(format!("{asked} is taken, or not in {range}; change loadBalancerIP"))
        });
    }
    let mut free = range.addresses().filter(|it| !taken.contains(it));
    for (key, _) in ours() {
        given.entry(key).or_insert_with(|| {
            free.next().ok_or(format!("all of {range} is taken; widen kubernetes.load_balancer_range"))
        });
    }
    given
}

/// `load` counts the addresses of each node.
fn holder(
    key: &Key,
    service: &Service,
    nodes: &Listed<Node>,
    slices: &Listed<Slice>,
    load: &BTreeMap<String, usize>,
) -> String {
    let has_endpoint = |name: &String| {
        slices.iter().any(|((space, _), it)| (space, &it.0) == (&key.0, &key.1) && it.1.contains(name))
    };
    let able = nodes.iter().filter(|((_, name), node)| {
        node.is_ready
            && !node.labels.contains_key(EXCLUDED_LABEL)
            && (!service.is_local || has_endpoint(name))
    });
    let is_holder = |name: &String| service.place.as_ref().is_some_and(|place| place.node == *name);
    let best = able.min_by_key(|((_, name), node)| (node.is_cordoned, !is_holder(name), load.get(name)));
    best.map(|((_, name), _)| name.clone()).unwrap_or_default()
}

fn status(name: &str, place: Option<&Place>) -> Value {
    let status = place.map_or(json!({}), |Place { address, node }| {
        let (state, reason) = if node.is_empty() { ("False", "NoReadyNode") } else { ("True", "OnNode") };
        json!({
            "loadBalancer": {"ingress": [{"ip": address, "ipMode": "VIP"}]},
            "conditions": [{"type": CONDITION, "status": state, "reason": reason, "message": node, "lastTransitionTime": date(now())}],
        })
    });
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "status": status})
}

pub async fn reconcile(curator: &Curator, client: &Client, nodes: &Mirror<Node>) -> Result<()> {
    let (all_services, all_slices) = (Mirror::default(), Mirror::default());
    let (mut services, mut slices, mut nodes) =
        (all_services.subscribe(), all_slices.subscribe(), nodes.subscribe());
    let mut opens = curator.store().open.subscribe();
    let rounds = async {
        // Writes that the mirror does not show yet, each with what it replaced.
        let (mut written, mut warned) = (BTreeMap::<String, [Option<Place>; 2]>::new(), BTreeSet::new());
        loop {
            let mut all: Listed<Service> = snapshot(&mut services).await;
            let (slices_now, nodes_now) = (snapshot(&mut slices).await, snapshot(&mut nodes).await);
            let mut pending = BTreeMap::new();
            for service in all.values_mut() {
                if let Some(write) = written.remove(&service.uid).filter(|[old, _]| *old == service.place) {
                    service.place.clone_from(&write[1]);
                    pending.insert(service.uid.clone(), write);
                }
            }
            written = pending;
            opens.mark_unchanged();
            let addresses = allocate(
                &all,
                curator.store().current().map_err(plain)?.records.kubernetes.load_balancer_range,
            );
            let mut load = BTreeMap::new();
            all.values()
                .flat_map(|it| &it.place)
                .for_each(|place| *load.entry(place.node.clone()).or_default() += 1);
            for (key @ (namespace, name), service) in &all {
                let address = addresses.get(key).and_then(|given| given.as_ref().ok());
                let place = address.map(|&address| Place {
                    address,
                    node: holder(key, service, &nodes_now, &slices_now, &load),
                });
                if place != service.place || place.is_none() && service.is_marked {
                    place.iter().for_each(|place| *load.entry(place.node.clone()).or_default() += 1);
                    let path = format!(
                        "/api/v1/namespaces/{namespace}/services/{name}/status?fieldManager=ashlar&force=true"
                    );
                    let answer = client.send(Method::PATCH, &path, &status(name, place.as_ref())).await;
                    written.extend(
                        answer.is_ok().then(|| (service.uid.clone(), [service.place.clone(), place])),
                    );
                    unless_refused(name, answer)?;
                }
                if let Some(Err(why)) =
                    addresses.get(key).filter(|it| it.is_err() && warned.insert(service.uid.clone()))
                {
                    warn(client, "Service", (key, &service.uid), "NoAddress", why).await?;
                }
            }
            sleep(PAUSE).await;
            tokio::select! {
                changed = services.changed() => changed?,
                changed = slices.changed(), if all.values().any(|it| it.is_ours && it.is_local) => changed?,
                changed = nodes.changed() => changed?,
                changed = opens.changed() => changed?,
                () = sleep(REST) => (written, warned) = Default::default(),
            }
        }
    };
    tokio::select! {
        ended = rounds => ended,
        Err(error) = client.follow("/api/v1/services", Service::of, &all_services) => Err(error.into()),
        Err(error) = client.follow("/apis/discovery.k8s.io/v1/endpointslices", Slice::of, &all_slices) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::client::global;

    fn address(last: u8) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, last)
    }

    proptest! {
        #[test]
        fn no_address_is_given_twice_and_none_moves(wishes in prop::collection::vec((prop::option::of(0..6u8), prop::option::of(0..6u8)), 0..7)) {
            let service = |(n, (has, asks)): (usize, (Option<u8>, Option<u8>))| {
                let place = has.map(|last| Place { address: address(last), node: String::new() });
                let asked = asks.map(|last| address(last).to_string()).unwrap_or_default();
                (global(&n.to_string()), Service { is_ours: true, place, asked, ..Service::default() })
            };
            let mut services: Listed<_> = wishes.into_iter().enumerate().map(service).collect();
            let range = AddressRange { first: address(1), last: address(4) };
            let places = |services: &_| Vec::from_iter(allocate(services, Some(range)).into_values().map(Result::ok));
            let given = places(&services);
            let distinct = BTreeSet::from_iter(given.iter().flatten());
            prop_assert!(distinct.len() == given.iter().flatten().count() && distinct.iter().all(|it| range.contains(**it)));
            for (service, given) in services.values_mut().zip(&given) {
                prop_assert!(given.is_none_or(|it| ["", &it.to_string()].contains(&&*service.asked)));
                prop_assert!(given.is_some() || !service.asked.is_empty() || distinct.len() == 4);
                service.place = given.map(|address| Place { address, node: String::new() });
            }
            prop_assert_eq!(places(&services), given);
        }
    }

    #[test]
    fn an_address_stays_on_its_node_until_that_is_unfit() {
        let place = Some(Place { address: address(1), node: "b".into() });
        let slices = [(global("s-1"), Slice("s".into(), ["a".into()].into()))].into();
        for (is_ready, is_cordoned, is_local, expected) in [
            (true, false, false, "b"),
            (false, false, false, "a"),
            (true, true, false, "a"),
            (true, false, true, "a"),
        ] {
            let node = |name, is_ready, is_cordoned| {
                (global(name), Node { is_ready, is_cordoned, ..Node::default() })
            };
            let nodes = [node("a", true, false), node("b", is_ready, is_cordoned)].into();
            let service = Service { is_local, place: place.clone(), ..Service::default() };
            assert_eq!(holder(&global("s"), &service, &nodes, &slices, &BTreeMap::new()), expected);
        }
    }
}
