//! The curator's three gRPC services. The server has settled what kind of caller may make each call.

use std::sync::{Arc, Mutex, PoisonError};

use ashlar_api::access::Access;
use ashlar_api::identity::generate_key;
use ashlar_api::server::caller;
use ashlar_api::tonic::{self, Request, Response, Status, Streaming};
use ashlar_api::v1::node_change::Change as NodeRequest;
use ashlar_api::v1::{self, Assignment, NodeState, Nothing, cluster_server, membership_server, peer_server};
use ashlar_api::{RELAY_CALL, RELAY_NODE, REQUEST_ID};
use ashlar_formats::cluster::{QUOTAS, begins_id, node_id};
use ashlar_formats::impact::Departure;
use ashlar_formats::kubernetes::{self, WORKER};
use ashlar_formats::signed::PublicKey;
use ashlar_formats::units::{ByteSize, as_u32};
use futures_util::stream::{self, BoxStream, StreamExt};

use super::departures::{self, Facts};
use super::kubernetes::admins;
use super::kubernetes::rules::{is_worker, put_bundle};
use super::records::{Change, Records, address_of};
use super::rules::{self, Ruling};
use super::store::closed;
use super::{Curator, backup, enrolment, leader, now, secrets, turns};
use crate::etcd::quota;

type Answer<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub struct Service(pub Arc<Curator>);

fn answer<T>(message: T) -> Answer<T> {
    Ok(Response::new(message))
}

fn header<T, V: std::str::FromStr>(request: &Request<T>, name: &str) -> Result<V, Status> {
    let value = request.metadata().get(name).and_then(|value| value.to_str().ok()?.parse().ok());
    value.ok_or_else(|| Status::invalid_argument(format!("give the header {name}")))
}

impl Service {
    /// The id of the calling node, and whether it is locked. Both kinds of certificate have the id as their name.
    fn listener<T>(&self, request: &Request<T>) -> Ruling<(String, bool)> {
        let caller = caller(request)?;
        if !self.0.store.current()?.records.nodes.contains_key(&caller.name) {
            return Err(Status::permission_denied(enrolment::UNKNOWN));
        }
        Ok((caller.name.clone(), caller.access == Access::Beacon))
    }
    async fn change<T: Sync>(
        &self,
        request: &Request<T>,
        decide: impl Fn(&Records) -> Ruling<Change>,
    ) -> Answer<v1::Outcome> {
        let id = header(request, REQUEST_ID).ok();
        let change = self.0.store.change_once(&caller(request)?.to_string(), id, decide).await?;
        answer(v1::Outcome { message: change.event.unwrap_or_else(|| "that was so already".into()) })
    }

    /// Only for a change that takes something away, as it asks every member.
    async fn facts_for(&self, asked: &v1::NodeChange) -> Result<Facts, Status> {
        match asked.change {
            Some(NodeRequest::RemoveRoles(_) | NodeRequest::Decommission(_) | NodeRequest::Delete(_)) => {
                self.0.facts().await
            }
            _ => Ok(Facts::default()),
        }
    }

    async fn take_leave(
        &self,
        who: &str,
        asked: &v1::Disruption,
        departure: Departure<'_>,
    ) -> Answer<v1::Leave> {
        let (facts, leave) = (self.0.facts().await?, Mutex::new(v1::Leave::default()));
        let decide = |records: &Records| {
            let (verdict, change) = departures::disrupt(records, asked, departure, &facts)?;
            *leave.lock().unwrap_or_else(PoisonError::into_inner) = verdict;
            Ok(change)
        };
        self.0.store.change(who, decide).await?;
        answer(leave.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    fn assignment(&self, records: &Records, key: &PublicKey) -> Ruling<Assignment> {
        let node = enrolment::approved(records, key)?;
        let (mut roles, mut values) = (node.roles.clone(), records.settings.values());
        roles.extend((is_worker(node) && !rules::has_role(node, WORKER)).then(|| WORKER.into()));
        values.extend(records.settings_of(&node.id).given(is_worker(node)));
        let settled = |trial: &v1::Trial| v1::Trial {
            number: trial.number,
            values: records.kubernetes.given(is_worker(node)),
            ..v1::Trial::default()
        };
        Ok(Assignment {
            trial: records.trial_on(&node.id).map(settled),
            secrets: secrets::for_roles(&self.0.charter, records, &roles),
            roles,
            pod_subnet: node.pod_subnet,
            seat: node.seat.clone(),
            charter: node.seat.as_ref().map(|_| self.0.charter.clone()),
            curators: records.curators().into(),
            settings: Some(v1::Settings { values, trial: None }),
            // Not before it has left etcd, which may still count on its vote, nor before its pods have moved.
            wipe: node.state() == NodeState::Decommissioned && node.seat.is_none() && !is_worker(node),
            wipe_disks: node.wipe_disks,
            restores: records.restores.iter().copied().collect(),
            revocations: (*records.revocations).clone(),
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
        let facts = self.facts_for(request.get_ref()).await?;
        self.change(&request, |records| rules::change_node(records, request.get_ref(), &facts)).await
    }

    async fn assess_node_change(&self, request: Request<v1::NodeChange>) -> Answer<v1::Impact> {
        let facts = self.facts_for(request.get_ref()).await?;
        let (_, impact) = rules::assess(&self.0.store.latest().await?.records, request.get_ref(), &facts)?;
        answer(impact.into())
    }

    async fn disrupt(&self, request: Request<v1::Disruption>) -> Answer<v1::Leave> {
        self.take_leave(&caller(&request)?.to_string(), request.get_ref(), Departure::Reboot).await
    }

    async fn create_ticket(&self, request: Request<v1::Ticket>) -> Answer<v1::NewTicket> {
        let random = generate_key().map_err(|error| Status::internal(error.to_string()))?.to_bytes();
        let token = format!("{}.{}", hex::encode(&random[..4]), hex::encode(&random[16..]));
        let decide = |records: &Records| enrolment::create_ticket(records, request.get_ref(), &token, now());
        self.0.store.change(&caller(&request)?.to_string(), decide).await?;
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
        let records = self.0.store.latest().await?.records;
        let mut values = records.settings.values();
        let is_set = ![kubernetes::Settings::default(), kubernetes::Settings::founding()]
            .contains(&records.kubernetes);
        let can_work = |report: &v1::Report| report.available_roles.iter().any(|role| role == WORKER);
        if is_set || records.nodes.values().flat_map(|node| &node.report).any(can_work) {
            values.extend(records.kubernetes.shown());
        }
        let trial =
            records.trial.as_deref().map(|trial| v1::Trial { values: Default::default(), ..trial.clone() });
        answer(v1::Settings { values, trial })
    }

    async fn set_settings(&self, request: Request<v1::Settings>) -> Answer<v1::Outcome> {
        let values = &request.get_ref().values;
        let highest = quota::highest(self.0.file_limit()?);
        let asked = values.get("etcd_quota").and_then(|value| value.parse::<ByteSize>().ok());
        if asked.is_some_and(|asked| asked.0 > highest && QUOTAS.contains(&asked.0)) {
            let most = ByteSize(highest);
            return rules::refuse(format!(
                "etcd_quota: the disk allows at most {most}; give the members larger disks"
            ));
        }
        let is_of_kubernetes =
            values.keys().any(|key| key.to_ascii_lowercase().starts_with(kubernetes::PREFIX));
        let facts = if is_of_kubernetes { self.0.facts().await? } else { Facts::default() };
        self.change(&request, |records| rules::change_settings(records, values, &facts.running, facts.now))
            .await
    }

    async fn set_secret(&self, request: Request<v1::SetSecretRequest>) -> Answer<v1::Outcome> {
        let record = secrets::seal(&self.0.charter, request.get_ref(), now())?;
        self.change(&request, |records| secrets::set(records, &record)).await
    }

    async fn remove_secret(&self, request: Request<v1::SecretName>) -> Answer<v1::Outcome> {
        self.change(&request, |records| secrets::remove(records, &request.get_ref().name)).await
    }

    async fn list_secrets(&self, _: Request<Nothing>) -> Answer<v1::SecretList> {
        let records = self.0.store.latest().await?.records;
        let shown = |record: &v1::SecretRecord| v1::SecretRecord { sealed: Vec::new(), ..record.clone() };
        answer(v1::SecretList { secrets: records.secrets.values().map(shown).collect() })
    }

    async fn create_kubeconfig(&self, request: Request<v1::KubeconfigOrder>) -> Answer<v1::Kubeconfig> {
        let (caller, random) = (
            caller(&request)?,
            generate_key().map_err(|error| Status::internal(error.to_string()))?.to_bytes(),
        );
        let record =
            admins::new(caller, hex::encode(&random[..4]), request.get_ref().valid_for_seconds, now())?;
        let (authority, identity) = self.0.admit(&record)?;
        self.0.store.change(&caller.to_string(), |records| admins::add(records, &record)).await?;
        answer(v1::Kubeconfig { authority, identity, record: Some(record) })
    }

    async fn list_kubeconfigs(&self, _: Request<Nothing>) -> Answer<v1::KubeconfigList> {
        answer(v1::KubeconfigList {
            kubeconfigs: self.0.store.latest().await?.records.kubeconfigs.values().cloned().collect(),
        })
    }

    async fn revoke_kubeconfig(&self, request: Request<v1::KubeconfigId>) -> Answer<v1::Outcome> {
        self.change(&request, |records| admins::revoke(records, &request.get_ref().id)).await
    }

    type BackupStream = backup::Pieces;

    async fn backup(&self, request: Request<v1::BackupOrder>) -> Answer<Self::BackupStream> {
        answer(if request.get_ref().scheduled {
            backup::latest_scheduled().await?
        } else {
            backup::fresh(&self.0).await?
        })
    }

    async fn revoke(&self, request: Request<v1::Revocations>) -> Answer<v1::Names> {
        self.0.revoke(&caller(&request)?.to_string(), &request.get_ref().signed).await?;
        answer(v1::Names {
            names: self.0.store.latest().await?.records.revocations.keys().cloned().collect(),
        })
    }

    async fn find_node(&self, request: Request<v1::NodeName>) -> Answer<v1::FoundNode> {
        let records = self.0.store.latest().await?.records;
        let node = rules::find(&records, &request.get_ref().name)?;
        // Anyone with a ticket can claim a host name.
        if node.state() == NodeState::New && !begins_id(request.get_ref().name.trim()) {
            return rules::refuse(format!("{} has that name, and is not approved", node.id));
        }
        answer(v1::FoundNode {
            id: node.id.clone(),
            key: node.key.clone(),
            address: address_of(node).into(),
            curators: records.curators().into(),
        })
    }

    type RelayStream = Streaming<v1::Chunk>;

    async fn relay(&self, request: Request<Streaming<v1::Chunk>>) -> Answer<Self::RelayStream> {
        let node: String = header(&request, RELAY_NODE)?;
        answer(self.0.relay.call(&node, request.into_inner()).await?)
    }

    async fn put_bundle(&self, request: Request<v1::Bundle>) -> Answer<v1::Outcome> {
        self.change(&request, |records| put_bundle(records, request.get_ref())).await
    }

    async fn list_bundles(&self, _: Request<Nothing>) -> Answer<v1::BundleList> {
        let records = self.0.store.latest().await?.records;
        let entry = |bundle: &Arc<v1::Bundle>| {
            let status =
                records.bundle_statuses.get(&bundle.name).filter(|status| status.digest == bundle.digest);
            v1::BundleEntry {
                name: bundle.name.clone(),
                state: status.map_or(0, |status| status.state),
                reason: status.map_or("no controller has applied it yet", |status| &status.reason).into(),
                objects: as_u32(bundle.objects.len()),
                report_only: bundle.report_only,
            }
        };
        answer(v1::BundleList { bundles: records.bundles.values().map(entry).collect() })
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

    async fn get_time(&self, _: Request<Nothing>) -> Answer<v1::Time> {
        let now = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        answer(v1::Time { microseconds: now.as_micros().try_into().unwrap_or(u64::MAX) })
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
        // Read at the latest revision: a node that failed over must not get an older assignment.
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
                            && Arc::ptr_eq(&seen.kubernetes, &records.kubernetes)
                            && seen.trial_on(&id) == records.trial_on(&id)
                            && Arc::ptr_eq(&seen.secrets, &records.secrets)
                            && Arc::ptr_eq(&seen.revocations, &records.revocations)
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

    async fn ask_to_reset(&self, request: Request<v1::Disruption>) -> Answer<v1::Leave> {
        let node = enrolment::approved(&self.0.store.current()?.records, &caller(&request)?.key)?.id.clone();
        self.take_leave(
            &node,
            &v1::Disruption { node: node.clone(), ..request.into_inner() },
            Departure::Reset,
        )
        .await
    }

    async fn take_turn(&self, request: Request<v1::TurnRequest>) -> Answer<v1::TurnAnswer> {
        let (key, facts, obstacle) = (caller(&request)?.key, self.0.facts().await?, Mutex::new(None));
        let decide = |records: &Records| {
            let (found, change) =
                turns::step(records, enrolment::approved(records, &key)?, request.get_ref(), &facts)?;
            *obstacle.lock().unwrap_or_else(PoisonError::into_inner) = found;
            Ok(change)
        };
        self.0.store.change(&node_id(&key), decide).await?;
        answer(v1::TurnAnswer { obstacle: obstacle.into_inner().unwrap_or_default().unwrap_or_default() })
    }

    async fn share_revocations(&self, request: Request<v1::Revocations>) -> Answer<Nothing> {
        self.0.revoke(&self.listener(&request)?.0, &request.get_ref().signed).await?;
        answer(Nothing {})
    }

    async fn get_beacon_certificate(&self, request: Request<v1::BeaconKey>) -> Answer<v1::NodeCertificate> {
        let key = request.get_ref().key[..]
            .try_into()
            .map_err(|_| Status::invalid_argument("that is not a key"))?;
        let der = self.0.authority.certify_beacon(PublicKey(key), &self.listener(&request)?.0);
        answer(v1::NodeCertificate {
            der: der.map_err(|error| Status::internal(error.to_string()))?,
            lifetime_ms: 0,
        })
    }

    type WatchCallsStream = BoxStream<'static, Result<v1::Call, Status>>;

    async fn watch_calls(&self, request: Request<Nothing>) -> Answer<Self::WatchCallsStream> {
        let (node, is_locked) = self.listener(&request)?;
        answer(self.0.relay.listen(&node, is_locked))
    }

    type AnswerCallStream = Streaming<v1::Chunk>;

    async fn answer_call(&self, request: Request<Streaming<v1::Chunk>>) -> Answer<Self::AnswerCallStream> {
        let (node, number) = (caller(&request)?.name.clone(), header(&request, RELAY_CALL)?);
        answer(self.0.relay.answer(&node, number, request.into_inner())?)
    }

    async fn get_directory(&self, request: Request<Nothing>) -> Answer<v1::Directory> {
        let records = self.0.store.current()?.records;
        enrolment::approved(&records, &caller(&request)?.key)?;
        answer((**records.directory()).clone())
    }

    async fn get_kubernetes_credentials(
        &self,
        request: Request<Nothing>,
    ) -> Answer<v1::KubernetesCredentials> {
        let open = self.0.store.latest().await?;
        answer(
            self.0
                .credentials_for(&open, enrolment::approved(&open.records, &caller(&request)?.key)?)
                .await?,
        )
    }
}

#[tonic::async_trait]
impl peer_server::Peer for Service {
    async fn get_heartbeats(&self, _: Request<Nothing>) -> Answer<v1::Heartbeats> {
        self.0.store.latest().await?;
        answer(v1::Heartbeats { heard_ms_ago: self.0.heartbeats.ages() })
    }

    async fn defragment(&self, request: Request<v1::DefragmentOrder>) -> Answer<Nothing> {
        leader::defragment(&self.0.store.current()?.etcd, request.into_inner()).await?;
        answer(Nothing {})
    }
}
