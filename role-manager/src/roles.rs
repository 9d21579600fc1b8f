//! The role reconciler: declares the services of the node's roles, and again whenever the roles change or
//! init is found running something else.
//!
//! A lone node's roles are its config's, and wait on nothing but init. In an image that can be in a cluster they
//! wait for /var, which says whether it is: then they are those that the cluster last gave it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_cluster::agent::control_plane;
use ashlar_formats::cluster::CONSENSUS_MEMBER;
use ashlar_formats::control::{Problem, Request};
use ashlar_formats::kubernetes::LAYER;
use ashlar_formats::node_config::{NodeConfig, services_of};
use ashlar_formats::service::{RESERVED_NAMES, Role, Services};
use ashlar_formats::status::Status;
use ashlar_kubernetes::Installed;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};

use crate::Node;
use crate::init::PROMPTLY;

/// Declaring what is so already disturbs nothing, so it is simply repeated.
const DRIFT_CHECK: Duration = Duration::from_secs(10);

const AWAITED: &str = "Kubernetes's roles";

pub async fn run(node: Arc<Node>) -> Result<()> {
    let agent =
        node.agent.subscribe().wait_for(|agent| agent.is_some() || !node.can_cluster()).await?.clone();
    let lone = watch::Sender::new(None);
    let mut memberships = agent.as_ref().map_or(&lone, |agent| &agent.saved).subscribe();
    let mut configs = node.init.follow::<NodeConfig>(Request::WatchConfig).await?;
    let mut config = configs.expect().await?;
    let mut checks = interval(DRIFT_CHECK);
    checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut planned: Option<(_, (Vec<String>, Services))> = None;
    let (mut kubernetes, mut may_be_waiting) = (Installed::default(), node.has_layer(LAYER));
    loop {
        let saved = memberships.borrow_and_update().clone();
        let mut defined = node.image.roles.clone();
        let secret = node.secret.borrow().clone();
        let mut wanted = match (saved.as_ref().and_then(|saved| saved.assignment.as_ref()), &secret) {
            (Some(assignment), Some(key)) => {
                let built_in =
                    control_plane::role(key, assignment, &node.image.trust, node.api_address.ip())?;
                defined
                    .entry(CONSENSUS_MEMBER.into())
                    .or_default()
                    .services
                    .extend(built_in.unwrap_or_default().services);
                Some(control_plane::roles_to_run(assignment))
            }
            // A founder has its roles in a moment, and must not be called ready without them.
            _ => config.cluster.bootstrap.is_none().then(|| config.roles.clone()),
        };
        let mut awaited = None;
        if let (Some(wanted), Some(agent), Some(saved), Some(key)) = (&mut wanted, &agent, &saved, &secret)
            && node.has_layer(LAYER)
        {
            let status = node.init.status().await?;
            let waiting = kubernetes.define((&node.host, &status), (agent, saved, key), &mut defined).await?;
            awaited = wanted.extract_if(.., |role| waiting.contains(&&**role)).last();
        }
        // Said before the other roles are declared, and taken back after this one is.
        if let Some(role) = &awaited {
            let wait = format!("the role {role} waits for an address, or for what its cluster must give it");
            node.init.report(AWAITED, Some(Problem::Wait(wait))).await?;
            may_be_waiting = true;
        }
        if let Some(wanted) = wanted {
            // Planned only when something has changed, so that a role that is left out is said once.
            let from = (defined, wanted);
            let (roles, services) = match planned.take().filter(|(known, _)| *known == from) {
                Some((_, known)) => known,
                None => {
                    let (roles, services, left_out) = plan(&from.0, from.1.clone());
                    // Init itself reports a config that names such a role.
                    let cause = left_out.filter(|_| saved.is_some());
                    let failure = cause
                        .map(|cause| format!("a role cannot run: {cause}; see `ashlar cluster role remove`"));
                    node.init.report("roles", failure.map(Problem::Failure)).await?;
                    (roles, services)
                }
            };
            planned = Some((from, (roles.clone(), services.clone())));
            node.init
                .call::<()>(Request::Declare { roles, services }, PROMPTLY)
                .await
                .context("cannot declare the services")?;
            if awaited.is_none() && std::mem::take(&mut may_be_waiting) {
                node.init.report(AWAITED, None).await?;
            }
            checks.reset();
        }
        tokio::select! {
            next = configs.expect() => config = next?,
            changed = memberships.changed() => changed?,
            _ = checks.tick() => {
                let status = node.init.status().await?;
                if status.shutting_down {
                    return std::future::pending().await;
                }
                if planned.as_ref().is_some_and(|(_, (roles, services))| has_drifted(&status, roles, services)) {
                    log::warn!("init does not run what the roles ask for; declaring them again");
                    continue;
                }
                kubernetes.tidy(&config).await;
                if let (Some(agent), Some(verdict)) = (&agent, kubernetes.verdict(&status)) {
                    agent.report.send_if_modified(|report| report.verdict.replace(verdict) != report.verdict);
                }
            }
        }
    }
}

fn has_drifted(status: &Status, roles: &[String], services: &Services) -> bool {
    let is_stray = |(name, service): (&String, &ashlar_formats::status::ServiceStatus)| {
        !services.contains_key(name) && !RESERVED_NAMES.contains(&&**name) && service.state.is_healthy()
    };
    status.roles != roles
        || services.keys().any(|name| !status.services.contains_key(name))
        || status.services.iter().any(is_stray)
}

/// The roles that can run, their services, and why any other cannot. This version of the image may lack a
/// role; that must not stop the others.
fn plan(defined: &BTreeMap<String, Role>, wanted: Vec<String>) -> (Vec<String>, Services, Option<String>) {
    if let Ok(services) = services_of(defined, &wanted) {
        return (wanted, services, None);
    }
    let (mut roles, mut services, mut left_out) = (Vec::new(), Services::new(), None);
    for role in wanted {
        roles.push(role);
        match services_of(defined, &roles) {
            Ok(more) => services = more,
            Err(error) => {
                log::error!("leaving a role out: {}", error.problem);
                left_out.get_or_insert(error.problem);
                roles.pop();
            }
        }
    }
    (roles, services, left_out)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_role_that_cannot_run_stops_no_other() {
        let role =
            |service: &str, program: &str| json!({ "services": { service: { "command": [program] } } });
        let defined =
            json!({ "web": role("httpd", "/a"), "clash": role("httpd", "/b"), "db": role("pg", "/c") });
        let wanted = ["gone", "web", "clash", "db"].map(String::from).into();
        let (roles, services, left_out) = plan(&serde_json::from_value(defined).unwrap(), wanted);
        assert_eq!(roles, ["web", "db"]);
        assert!(left_out.unwrap().contains("no role \"gone\""));
        assert_eq!(services.keys().collect::<Vec<_>>(), ["httpd", "pg"]);
        assert_eq!(services["httpd"].command, ["/a"]);
    }
}
