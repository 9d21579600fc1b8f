//! Gets the node into a cluster, and back in by a new ticket if the cluster has lost it. Its result is the saved membership, which the other parts wait for.
//!
//! Founding a cluster only writes down a first assignment. From there on the founder is like any other node.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use ashlar_api::authority::{Authority, curator_at};
use ashlar_api::identity::{Identity, generate_key};
use ashlar_api::tonic::Code;
use ashlar_api::v1::membership_client::MembershipClient;
use ashlar_api::v1::{Admission, Application, Assignment, Charter, Entry, NodeState, Seat};
use ashlar_formats::cluster::{
    Bootstrap, CONSENSUS_MEMBER, CURATOR_PORT, Join, KUBERNETES_CONTROLLER, split_ticket,
};
use ashlar_formats::signed::PublicKey;
use tokio::net::lookup_host;
use tokio::time::{sleep, timeout};

use super::{Agent, CALL_LIMIT, Standing, directory, explain, promptly};
use crate::curator::kubernetes::pki;

const APPROVAL_POLL: Duration = Duration::from_secs(2);

pub async fn run(agent: Arc<Agent>) -> Result<()> {
    let (mut configs, mut standings, mut spent) =
        (agent.config.subscribe(), agent.standing.subscribe(), agent.bootstrap_spent.subscribe());
    let mut announced = false;
    loop {
        let (config, saved) = (configs.borrow_and_update().clone(), agent.saved.borrow().clone());
        let (is_cut_off, is_spent) =
            (*standings.borrow_and_update() != Standing::Fine, *spent.borrow_and_update());
        let may_use = |join: &&Join| {
            saved.as_ref().is_none_or(|saved| {
                is_cut_off && !saved.deleted && saved.authority == join.ca.0 && has_secret(join)
            })
        };
        if saved.is_none() {
            agent.stand(if is_spent && config.cluster.bootstrap.is_some() {
                Standing::Spent
            } else {
                Standing::Fine
            });
        }
        if let Some(bootstrap) = config.cluster.bootstrap.as_ref().filter(|_| saved.is_none() && !is_spent) {
            found(&agent, bootstrap, config.roles).await?;
        } else if let Some(join) = config.cluster.join.as_ref().filter(may_use) {
            enter(&agent, join, &mut announced).await?;
            sleep(APPROVAL_POLL).await;
        } else {
            tokio::select! {
                changed = configs.changed() => changed?,
                changed = standings.changed() => changed?,
                changed = spent.changed() => changed?,
            }
        }
    }
}

fn has_secret(join: &Join) -> bool {
    split_ticket(&join.ticket).is_some_and(|(_, secret)| secret != [0; 16])
}

/// A node that was in the cluster before keeps all that it has.
async fn enter(agent: &Agent, join: &Join, announced: &mut bool) -> Result<()> {
    let admission = apply(agent, join).await?;
    if admission.state() == NodeState::New {
        if !std::mem::replace(announced, true) {
            let fingerprint = PublicKey::from(&agent.key).fingerprint();
            log::info!("{} waits for `ashlar cluster approve`; its fingerprint is {fingerprint}", agent.id);
        }
        return Ok(());
    }
    let is_new = agent.saved.borrow().is_none();
    agent
        .save(|saved| {
            saved.authority = join.ca.0.into();
            directory::add_curators(saved, admission.curators);
        })
        .await?;
    if is_new {
        log::info!("joined the cluster as {}", agent.id);
    }
    Ok(())
}

async fn found(agent: &Agent, bootstrap: &Bootstrap, mut roles: Vec<String>) -> Result<()> {
    let available = agent.report.borrow().available_roles.clone();
    let offers = |role: &&str| available.iter().any(|offered| offered == role);
    Some(CONSENSUS_MEMBER)
        .filter(offers)
        .context("a node without a disk cannot found a cluster; install it first")?;
    roles.extend([CONSENSUS_MEMBER, KUBERNETES_CONTROLLER].into_iter().filter(offers).map(Into::into));
    roles.sort();
    roles.dedup();
    let charter = Charter {
        authority_key: generate_key()?.to_bytes().into(),
        etcd_authority_key: generate_key()?.to_bytes().into(),
        election_timeout_ms: bootstrap.election_timeout.0.as_millis().try_into()?,
        quota: bootstrap.quota.map_or(0, |quota| quota.0),
        // In every cluster, so that a later image can bring Kubernetes.
        kubernetes: Some(pki::generate()?),
        first_settings: bootstrap.kubernetes_settings().map_err(anyhow::Error::msg)?.given(false),
    };
    let authority = Authority::from_secret(&charter.authority_key)?.public_key();
    let assignment = Assignment {
        roles: roles.clone(),
        seat: Some(Seat {
            member_id: 0,
            first_members: vec![agent.id.clone()],
            voter: true,
            first_roles: roles.clone(),
            ..Seat::default()
        }),
        charter: Some(charter),
        curators: vec![Entry { id: agent.id.clone(), ..Entry::default() }],
        ..Assignment::default()
    };
    agent.save(|saved| (saved.authority, saved.assignment) = (authority.0.into(), Some(assignment))).await?;
    log::info!("founded a cluster as {}", agent.id);
    Ok(())
}

/// The ticket goes only to a curator that has proved to be of the cluster that the config names.
async fn apply(agent: &Agent, join: &Join) -> Result<Admission> {
    ensure!(
        has_secret(join),
        "this machine's ticket was erased when it joined before; apply a config from `ashlar cluster ticket`"
    );
    let identity = Identity::node(&agent.key, false)?;
    let mut failure = anyhow!("none of its addresses is known");
    for host in &join.addresses {
        let addresses: Vec<SocketAddr> = match host.parse::<IpAddr>() {
            Ok(address) => vec![(address, CURATOR_PORT).into()],
            Err(_) => timeout(CALL_LIMIT, lookup_host((&**host, CURATOR_PORT)))
                .await
                .into_iter()
                .flatten()
                .flatten()
                .collect(),
        };
        for address in addresses {
            let application =
                Application { ticket: join.ticket.clone(), report: Some(agent.report.borrow().clone()) };
            failure = match curator_at(address, &identity, join.ca).await {
                Err(error) => anyhow!("{address}: {error}"),
                Ok(channel) => match promptly(MembershipClient::new(channel).register(application)).await {
                    Ok(admission) => return Ok(admission),
                    Err(status)
                        if matches!(status.code(), Code::PermissionDenied | Code::FailedPrecondition) =>
                    {
                        return Err(explain(status).context("the cluster refuses this node"));
                    }
                    Err(status) => explain(status),
                },
            };
        }
    }
    Err(failure.context("cannot reach the cluster"))
}
