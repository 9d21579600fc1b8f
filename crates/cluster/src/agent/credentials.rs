//! Keeps the certificates of the node's Kubernetes roles current. They are saved, so a boot needs no curator.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use ashlar_api::tonic::Status;
use ashlar_api::v1::{KubernetesCredentials, Nothing, SavedMembership};
use ashlar_formats::cluster::KUBERNETES_CONTROLLER;
use ashlar_formats::kubernetes::{self, WORKER};
use tokio::time::timeout;

use super::connection::Client;
use super::{Agent, promptly};

/// The clock may be set at any time, so it is looked at and never slept on.
const CLOCK_CHECK: Duration = Duration::from_secs(10);

pub async fn run(agent: Arc<Agent>) -> Result<()> {
    agent.link.keep_using(|client| renew(&agent, client)).await
}

/// All that certificates follow from. None for a node that needs none.
fn occasion(saved: &SavedMembership, id: &str) -> Option<String> {
    let assignment = saved.assignment.as_ref()?;
    let [controls, works] =
        [KUBERNETES_CONTROLLER, WORKER].map(|role| assignment.roles.iter().any(|held| held == role));
    let values = &assignment.settings.as_ref().filter(|_| controls || works)?.values;
    let kubernetes::Settings { domain, api_names, api_address, .. } = kubernetes::Settings::stored(values);
    let address = assignment.curators.iter().find(|entry| entry.id == id).map(|entry| &entry.address);
    let entries = || saved.directory.iter().flat_map(|directory| &directory.entries);
    let listed = entries().find(|entry| entry.id == id).map(|entry| &entry.address);
    let claims = entries().filter(|entry| Some(&entry.address) == listed).count();
    Some(format!(
        "{:?} {:?} {:?}",
        works.then_some((listed, claims)),
        values.get("certificate_lifetime"),
        controls.then_some((domain, api_names, api_address, address))
    ))
}

async fn renew(agent: &Agent, mut client: Client) -> Result<Status> {
    let mut changes = agent.saved.subscribe();
    loop {
        changes.mark_unchanged();
        let (saved, now) = (agent.membership().await, SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
        let serves = |held: &KubernetesCredentials, occasion: &str| {
            held.occasion == occasion
                && (held.received..held.received + held.lifetime_seconds / 3).contains(&now)
        };
        match occasion(&saved, &agent.id) {
            Some(occasion) if !saved.kubernetes.as_ref().is_some_and(|held| serves(held, &occasion)) => {
                let new = match promptly(client.get_kubernetes_credentials(Nothing {})).await {
                    Ok(new) => KubernetesCredentials { received: now, occasion, ..new },
                    Err(status) => return Ok(status),
                };
                agent.save(|saved| saved.kubernetes = Some(new)).await?;
                log::info!("has new certificates for Kubernetes");
            }
            None if saved.kubernetes.is_some() => agent.save(|saved| saved.kubernetes = None).await?,
            _ => {}
        }
        let _ = timeout(CLOCK_CHECK, changes.changed()).await;
    }
}
