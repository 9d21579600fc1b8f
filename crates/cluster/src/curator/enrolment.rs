//! What a node may do: come in with a ticket, and speak for itself. Pure functions.
//!
//! A node is known by its key. Registering again finds the same record and uses no ticket, so every step can
//! be repeated after a crash or a lost reply.

use std::net::IpAddr;
use std::sync::Arc;

use ashlar_api::tonic::Status;
use ashlar_api::v1::{Application, NodeRecord, NodeState, Report, Ticket};
use ashlar_formats::cluster::{node_id, split_ticket};
use ashlar_formats::signed::PublicKey;
use ashlar_formats::text::is_name;
use sha2::{Digest, Sha256};

use super::records::{Change, Edit, Records};
use super::rules::{Ruling, check_labels, check_roles, refuse};

const MAX_NODES: usize = 4000;
const MAX_TICKETS: usize = 1000;
const LONGEST_TICKET: u64 = 366 * 86_400;
/// Nodes of every version act on these two answers, so their words stay.
pub const DELETED: &str = "this node was deleted from the cluster; reset it to let it join anew";
pub const UNKNOWN: &str = "the cluster does not know this node";

fn denied<T>(why: &str) -> Ruling<T> {
    Err(Status::permission_denied(why))
}

/// The record of the node with this key, if there is one.
fn known<'a>(records: &'a Records, key: &PublicKey) -> Ruling<Option<&'a Arc<NodeRecord>>> {
    let id = node_id(key);
    match records.nodes.get(&id) {
        _ if records.deleted.contains(&id) => denied(DELETED),
        Some(node) if node.key != key.0 => {
            denied("another node has this node's id; reset it to give it a new key")
        }
        node => Ok(node),
    }
}

/// The record of a node that may use the cluster.
pub fn approved<'a>(records: &'a Records, key: &PublicKey) -> Ruling<&'a Arc<NodeRecord>> {
    match known(records, key)? {
        None => denied(UNKNOWN),
        Some(node) if node.state() == NodeState::New => {
            denied("this node is not approved; see `ashlar cluster approve`")
        }
        Some(node) => Ok(node),
    }
}

fn check_report(report: Option<&Report>) -> Ruling<&Report> {
    let is_sound = |report: &&Report| {
        (report.address.is_empty() || report.address.parse::<IpAddr>().is_ok())
            && [0, 32].contains(&report.tunnel_key.len())
            && report.verdict.as_ref().is_none_or(|verdict| verdict.failure.len() <= 2048)
            && report.available_roles.iter().chain(&report.roles).all(|role| is_name(role))
    };
    report.filter(is_sound).ok_or_else(|| Status::invalid_argument("the node's report is malformed"))
}

pub fn register(records: &Records, key: &PublicKey, application: &Application, now: u64) -> Ruling<Change> {
    if known(records, key)?.is_some() {
        return Ok(Change::default());
    }
    let fits = |(id, secret): (String, [u8; 16])| {
        records.tickets.get(&id).filter(|ticket| ticket.secret_hash == Sha256::digest(secret)[..])
    };
    let ticket = match split_ticket(&application.ticket).and_then(fits) {
        None => {
            return denied("the ticket is not one of this cluster's; make one with `ashlar cluster ticket`");
        }
        Some(ticket) if ticket.revoked => return denied("the ticket was revoked; make a new one"),
        Some(ticket) if ticket.expires < now => return denied("the ticket has expired; make a new one"),
        Some(ticket) if ticket.max_uses.is_some_and(|most| ticket.uses >= most) => {
            return denied("the ticket is used up; make a new one");
        }
        Some(ticket) => ticket,
    };
    if records.nodes.len() >= MAX_NODES {
        return refuse(format!("the cluster has {MAX_NODES} nodes, which is its limit; delete some"));
    }
    let node = NodeRecord {
        id: node_id(key),
        key: key.0.into(),
        state: if ticket.approves { NodeState::Approved } else { NodeState::New }.into(),
        roles: ticket.roles.clone(),
        labels: ticket.labels.clone(),
        report: Some(check_report(application.report.as_ref())?.clone()),
        ticket: ticket.id.clone(),
        registered: now,
        ..NodeRecord::default()
    };
    check_roles(records, &node, &node.roles)?;
    let event = format!(
        "registered with ticket {}{}",
        ticket.id,
        if ticket.approves { ", which approved it" } else { "" }
    );
    let used = Ticket { uses: ticket.uses.saturating_add(1), ..ticket.clone() };
    Ok(Change { edits: vec![Edit::Node(node.into()), Edit::Ticket(used)], event: Some(event) })
}

/// A report that says nothing new changes nothing, so heartbeats cost etcd nothing.
pub fn report(records: &Records, key: &PublicKey, about: &str, report: Option<&Report>) -> Ruling<Change> {
    let node = approved(records, key)?;
    if about != node.id {
        return denied("a node may report only its own status");
    }
    let comes_up = node.state() == NodeState::Approved;
    if !comes_up && node.report.as_ref() == report {
        return Ok(Change::default());
    }
    let mut node = NodeRecord { report: Some(check_report(report)?.clone()), ..(**node).clone() };
    node.set_state(node.state().max(NodeState::Up));
    Ok(Change { edits: vec![Edit::Node(node.into())], event: comes_up.then(|| "came up".into()) })
}

/// `token` is the new ticket's, drawn by the caller.
pub fn create_ticket(records: &Records, asked: &Ticket, token: &str, now: u64) -> Ruling<Change> {
    let (id, secret) = split_ticket(token)
        .filter(|(id, _)| !records.tickets.contains_key(id))
        .ok_or_else(|| Status::aborted("try again"))?;
    if !(1..=LONGEST_TICKET).contains(&asked.valid_for_seconds) || asked.max_uses == Some(0) {
        return refuse("a ticket lasts from a second to a year, and has at least one use");
    }
    if asked.approves && asked.max_uses.is_none() {
        return refuse(
            "a ticket that approves nodes needs a limit, or one leak lets in any number; give --uses",
        );
    }
    check_labels(&asked.labels)?;
    // No node is here to ask yet, so each role must be one that some node has to offer.
    let mut available_roles: Vec<_> = records
        .nodes
        .values()
        .flat_map(|node| &node.report)
        .flat_map(|report| report.available_roles.clone())
        .collect();
    available_roles.sort();
    available_roles.dedup();
    let mut roles = asked.roles.clone();
    roles.sort();
    roles.dedup();
    let report = Some(Report { available_roles, ..Report::default() });
    check_roles(
        records,
        &NodeRecord { id: "a node".into(), roles: roles.clone(), report, ..NodeRecord::default() },
        &roles,
    )?;

    let (expired, live): (Vec<_>, Vec<_>) = records.tickets.values().partition(|ticket| ticket.expires < now);
    if live.len() >= MAX_TICKETS {
        return refuse(format!(
            "the cluster has {MAX_TICKETS} tickets that have not expired; use one ticket for many nodes"
        ));
    }
    let event = Some(format!("made ticket {id}"));
    let (expires, secret_hash) = (now + asked.valid_for_seconds, Sha256::digest(secret).to_vec());
    let ticket = Ticket { id, expires, secret_hash, roles, uses: 0, revoked: false, ..asked.clone() };
    // A few at a time, as a transaction is limited in size.
    let swept = expired
        .iter()
        .filter(|old| old.expires + 30 * 86_400 < now)
        .take(32)
        .map(|old| Edit::DropTicket(old.id.clone()));
    Ok(Change { edits: swept.chain([Edit::Ticket(ticket)]).collect(), event })
}

pub fn revoke_ticket(records: &Records, id: &str) -> Ruling<Change> {
    // A whole token is taken too, and its secret is never repeated.
    let id = id.trim().split('.').next().unwrap_or_default().to_ascii_lowercase();
    match records.tickets.get(&id) {
        None => {
            Err(Status::not_found(format!("there is no ticket {id:?}; see `ashlar cluster ticket list`")))
        }
        Some(ticket) if ticket.revoked => Ok(Change::default()),
        Some(ticket) => Ok(Change::of(
            Edit::Ticket(Ticket { revoked: true, ..ticket.clone() }),
            format!("revoked ticket {id}"),
        )),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::rules::tests::cluster;
    use super::*;

    const TOKEN: &str = "0a0b0c0d.000102030405060708090a0b0c0d0e0f";

    fn with_ticket(asked: Ticket) -> Records {
        let mut records = cluster(1);
        records.apply(
            &create_ticket(&records, &Ticket { valid_for_seconds: 60, ..asked }, TOKEN, 1000).unwrap(),
        );
        records
    }

    fn application(ticket: &str) -> Application {
        Application {
            ticket: ticket.into(),
            report: Some(Report { available_roles: vec!["web".into()], ..Report::default() }),
        }
    }

    #[test]
    fn a_bad_ticket_is_refused_with_its_cause() {
        let mut records = with_ticket(Ticket::default());
        let cause = |records: &Records, token: &str, now| {
            register(records, &PublicKey([1; 32]), &application(token), now).unwrap_err().message().to_owned()
        };
        assert!(cause(&records, &TOKEN.replace("0f", "ff"), 1000).contains("not one of this cluster's"));
        assert!(cause(&records, TOKEN, 1061).contains("expired"));
        records.apply(&revoke_ticket(&records, TOKEN).unwrap());
        assert!(cause(&records, TOKEN, 1000).contains("revoked"));
        let for_another_image =
            with_ticket(Ticket { roles: vec!["consensus-member".into()], ..Ticket::default() });
        assert!(cause(&for_another_image, TOKEN, 1000).contains("it can run: web"));
    }

    #[test]
    fn only_an_approved_node_reports_and_only_of_itself() {
        let (key, said) = (PublicKey([1; 32]), application(TOKEN).report);
        for approves in [false, true] {
            let mut records = with_ticket(Ticket {
                approves,
                max_uses: Some(1),
                roles: vec!["web".into()],
                ..Ticket::default()
            });
            records.apply(&register(&records, &key, &application(TOKEN), 1000).unwrap());
            assert!(report(&records, &key, "node-0000", said.as_ref()).is_err());
            let Ok(change) = report(&records, &key, &node_id(&key), said.as_ref()) else {
                assert!(!approves);
                continue;
            };
            records.apply(&change);
            assert_eq!((records.nodes[&node_id(&key)].state(), approves), (NodeState::Up, true));
            assert_eq!(report(&records, &key, &node_id(&key), said.as_ref()).unwrap(), Change::default());
            records.apply(&Change::of(Edit::DeleteNode(node_id(&key)), String::new()));
            assert!(
                register(&records, &key, &application(TOKEN), 1000)
                    .unwrap_err()
                    .message()
                    .contains("deleted")
            );
        }
    }

    proptest! {
        #[test]
        fn a_ticket_counts_nodes_not_attempts(most in 1..4u32, keys in prop::collection::vec(0..5u8, 0..15)) {
            let mut records = with_ticket(Ticket { max_uses: Some(most), ..Ticket::default() });
            let mut admitted = std::collections::BTreeSet::new();
            for key in keys {
                let ruling = register(&records, &PublicKey([key; 32]), &application(TOKEN), 1000);
                prop_assert_eq!(ruling.is_ok(), admitted.contains(&key) || admitted.len() < most as usize);
                if let Ok(change) = ruling {
                    records.apply(&change);
                    admitted.insert(key);
                }
            }
        }
    }
}
