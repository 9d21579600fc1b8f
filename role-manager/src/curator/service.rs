//! The curator's three gRPC services. The door has settled what kind of caller may make each call.

use std::sync::Arc;

use ashlar_api::access::Caller;
use ashlar_api::identity::generate_key;
use ashlar_api::tonic::{self, Request, Response, Status};
use ashlar_api::v1::node_change::Change as Wish;
use ashlar_api::v1::{self, Assignment, NodeState, Nothing, cluster_server, membership_server, peer_server};
use ashlar_formats::cluster::node_id;
use ashlar_formats::signed::PublicKey;
use futures_util::stream::{self, BoxStream, StreamExt};

use super::records::{Change, Edit, Records};
use super::rules::{self, Ruling, refuse};
use super::store::closed;
use super::{Curator, enrolment, now, steward};

type Answer<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub struct Service(pub Arc<Curator>);

fn caller<T>(request: &Request<T>) -> Result<&Caller, Status> {
    request.extensions().get().ok_or_else(|| Status::internal("no caller"))
}

fn answer<T>(message: T) -> Answer<T> {
    Ok(Response::new(message))
}

impl Service {
    async fn change<T: Sync>(
        &self,
        request: &Request<T>,
        decide: impl Fn(&Records) -> Ruling<Change>,
    ) -> Answer<v1::Outcome> {
        let change = self.0.store.change(&caller(request)?.to_string(), decide).await?;
        answer(v1::Outcome { message: change.event.unwrap_or_else(|| "that was so already".into()) })
    }

    fn assignment(&self, records: &Records, key: &PublicKey) -> Ruling<Assignment> {
        let node = enrolment::approved(records, key)?;
        Ok(Assignment {
            roles: node.roles.clone(),
            seat: node.seat.clone(),
            charter: node.seat.as_ref().map(|_| self.0.charter.clone()),
            curators: records.curators().into(),
            settings: Some(v1::Settings { values: records.settings.values() }),
            // Not before it has left etcd, which may still count on its vote.
            wipe: node.state() == NodeState::Decommissioned && node.seat.is_none(),
        })
    }
}

#[tonic::async_trait]
impl cluster_server::Cluster for Service {
    async fn list_nodes(&self, _: Request<Nothing>) -> Answer<v1::NodeList> {
        let open = self.0.store.latest().await?;
        let (survey, status, members) =
            tokio::join!(self.0.survey(&open), open.etcd.status(), open.etcd.members());
        let leader = status.map(|status| status.leader)?;
        let leader = members?.into_iter().find(|member| member.member_id == leader);
        let entry = |node: &Arc<v1::NodeRecord>| v1::NodeEntry {
            record: Some((**node).clone()),
            healthy: survey.is_healthy(&node.id),
            heard_ms_ago: survey.heard_ms_ago.get(&node.id).copied(),
            leader: leader.as_ref().is_some_and(|leader| leader.node == node.id),
        };
        answer(v1::NodeList { nodes: open.records.nodes.values().map(entry).collect() })
    }

    async fn change_node(&self, request: Request<v1::NodeChange>) -> Answer<v1::Outcome> {
        let v1::NodeChange { node, change } = request.get_ref();
        let wish = change
            .as_ref()
            .ok_or_else(|| Status::invalid_argument("this curator does not know that change"))?;
        let open = self.0.store.latest().await?;
        let may_lose_member = matches!(wish, Wish::RemoveRoles(_) | Wish::Decommission(_) | Wish::Delete(_))
            && rules::find(&open.records, node).is_ok_and(|node| node.seat.is_some());
        let alive = if may_lose_member { self.0.survey(&open).await.members } else { Default::default() };
        self.change(&request, |records| rules::change_node(records, node, wish, &alive)).await
    }

    async fn create_ticket(&self, request: Request<v1::Ticket>) -> Answer<v1::NewTicket> {
        let random = generate_key().map_err(|error| Status::internal(error.to_string()))?.to_bytes();
        let token = format!("{}.{}", hex::encode(&random[..4]), hex::encode(&random[16..]));
        self.change(&request, |records| enrolment::create_ticket(records, request.get_ref(), &token, now()))
            .await?;
        answer(v1::NewTicket { token, curators: self.0.store.current()?.records.curators().into() })
    }

    async fn list_tickets(&self, _: Request<Nothing>) -> Answer<v1::TicketList> {
        let records = self.0.store.latest().await?.records;
        let shown = |ticket: &v1::Ticket| v1::Ticket { secret_hash: Vec::new(), ..ticket.clone() };
        answer(v1::TicketList { tickets: records.tickets.values().map(shown).collect() })
    }

    async fn revoke_ticket(&self, request: Request<v1::TicketId>) -> Answer<v1::Outcome> {
        self.change(&request, |records| enrolment::revoke_ticket(records, &request.get_ref().id)).await
    }

    async fn get_settings(&self, _: Request<Nothing>) -> Answer<v1::Settings> {
        answer(v1::Settings { values: self.0.store.latest().await?.records.settings.values() })
    }

    async fn set_settings(&self, request: Request<v1::Settings>) -> Answer<v1::Outcome> {
        let decide = |records: &Records| {
            let (old, new) = (
                records.settings.values(),
                records.settings.changed(&request.get_ref().values).or_else(refuse)?,
            );
            let changed: Vec<_> = new
                .values()
                .iter()
                .filter(|(key, value)| old[*key] != **value)
                .map(|(key, value)| format!("{key}={value}"))
                .collect();
            Ok(if changed.is_empty() {
                Change::default()
            } else {
                Change::of(Edit::Settings(new), format!("set {}", changed.join(", ")))
            })
        };
        self.change(&request, decide).await
    }

    async fn list_events(&self, request: Request<v1::EventQuery>) -> Answer<v1::EventList> {
        answer(v1::EventList { events: self.0.store.events(request.get_ref().count.into()).await? })
    }
}

#[tonic::async_trait]
impl membership_server::Membership for Service {
    async fn register(&self, request: Request<v1::Application>) -> Answer<v1::Admission> {
        let key = caller(&request)?.key;
        self.0
            .store
            .change(&node_id(&key), |records| enrolment::register(records, &key, request.get_ref(), now()))
            .await?;
        let records = self.0.store.current()?.records;
        let state = records.nodes.get(&node_id(&key)).ok_or_else(closed)?.state;
        answer(v1::Admission { state, curators: records.curators().into() })
    }

    async fn get_certificate(&self, request: Request<Nothing>) -> Answer<v1::NodeCertificate> {
        let (key, records) = (caller(&request)?.key, self.0.store.latest().await?.records);
        let (node, lifetime) =
            (enrolment::approved(&records, &key)?, records.settings.certificate_lifetime.0);
        let der = self.0.authority.certify_node(key, &node.id, now() + lifetime.as_secs());
        let der = der.map_err(|error| Status::internal(error.to_string()))?;
        answer(v1::NodeCertificate { der, lifetime_ms: lifetime.as_secs() * 1000 })
    }

    async fn ping(&self, request: Request<Nothing>) -> Answer<Nothing> {
        enrolment::approved(&self.0.store.latest().await?.records, &caller(&request)?.key)?;
        answer(Nothing {})
    }

    async fn heartbeat(&self, request: Request<v1::Beat>) -> Answer<v1::Echo> {
        let (key, beat) = (caller(&request)?.key, request.get_ref());
        let decide = |records: &Records| enrolment::report(records, &key, &beat.node, beat.report.as_ref());
        let has_news = !decide(&self.0.store.current()?.records)?.edits.is_empty();
        self.0.heartbeats.note(&beat.node);
        if has_news {
            self.0.store.change(&beat.node, decide).await?;
        }
        answer(v1::Echo { directory_digest: self.0.store.current()?.records.directory().digest.clone() })
    }

    type WatchAssignmentStream = BoxStream<'static, Result<Assignment, Status>>;

    async fn watch_assignment(&self, request: Request<Nothing>) -> Answer<Self::WatchAssignmentStream> {
        let key = caller(&request)?.key;
        // Or a node that comes from another curator could be told something older than it knows.
        let records = self.0.store.latest().await?.records;
        let id = enrolment::approved(&records, &key)?.id.clone();
        let mut opens = self.0.store.open.subscribe();
        opens.mark_changed();
        let start = (self.clone(), id, opens, None::<Arc<Records>>, None);
        let assignments =
            stream::try_unfold(start, move |(service, id, mut opens, mut seen, sent)| async move {
                loop {
                    opens.changed().await.map_err(|_| closed())?;
                    let records = opens.borrow_and_update().as_ref().ok_or_else(closed)?.records.clone();
                    // Every change wakes every node's stream, so one that is not about this node must cost little.
                    let is_same = seen.replace(records.clone()).is_some_and(|seen| {
                        let same_node = seen
                            .nodes
                            .get(&id)
                            .zip(records.nodes.get(&id))
                            .is_some_and(|(a, b)| Arc::ptr_eq(a, b));
                        same_node
                            && seen.settings == records.settings
                            && seen.curators() == records.curators()
                    });
                    if !is_same {
                        let assignment = service.assignment(&records, &key)?;
                        if sent.as_ref() != Some(&assignment) {
                            return Ok(Some((
                                assignment.clone(),
                                (service, id, opens, seen, Some(assignment)),
                            )));
                        }
                    }
                }
            });
        answer(assignments.boxed())
    }

    async fn get_directory(&self, request: Request<Nothing>) -> Answer<v1::Directory> {
        let records = self.0.store.current()?.records;
        enrolment::approved(&records, &caller(&request)?.key)?;
        answer((**records.directory()).clone())
    }
}

#[tonic::async_trait]
impl peer_server::Peer for Service {
    async fn get_heartbeats(&self, _: Request<Nothing>) -> Answer<v1::Heartbeats> {
        self.0.store.latest().await?;
        answer(v1::Heartbeats { heard_ms_ago: self.0.heartbeats.ages() })
    }

    async fn defragment(&self, request: Request<v1::DefragmentOrder>) -> Answer<Nothing> {
        steward::defragment(&self.0.store.current()?.etcd, request.into_inner()).await?;
        answer(Nothing {})
    }
}
