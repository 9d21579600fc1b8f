//! Declares the services of the node's roles, and again whenever the roles change.
//!
//! This waits on nothing but init: not on storage, keys or the API.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use ashlar_formats::control::Request;
use ashlar_formats::node_config::{NodeConfig, services_of};
use ashlar_formats::service::{Role, Services};

use crate::Node;
use crate::init::PROMPTLY;

pub async fn run(node: Arc<Node>) -> Result<()> {
    let mut configs = node.init.follow::<NodeConfig>(Request::WatchConfig).await?;
    loop {
        let wanted = configs.expect().await?.roles;
        let (roles, services) = plan(&node.image.roles, wanted);
        let declare = Request::Declare { roles, services };
        node.init.call::<()>(declare, PROMPTLY).await.context("cannot declare the services")?;
    }
}

/// The roles that can run, and their services. A saved config may name a role that this version of the image
/// lacks; that must not stop the others.
fn plan(defined: &BTreeMap<String, Role>, wanted: Vec<String>) -> (Vec<String>, Services) {
    if let Ok(services) = services_of(defined, &wanted) {
        return (wanted, services);
    }
    let (mut roles, mut services) = (Vec::new(), Services::new());
    for role in wanted {
        roles.push(role);
        match services_of(defined, &roles) {
            Ok(more) => services = more,
            Err(error) => {
                log::error!("leaving a role out: {}", error.problem);
                roles.pop();
            }
        }
    }
    (roles, services)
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
        let (roles, services) = plan(&serde_json::from_value(defined).unwrap(), wanted);
        assert_eq!(roles, ["web", "db"]);
        assert_eq!(services.keys().collect::<Vec<_>>(), ["httpd", "pg"]);
        assert_eq!(services["httpd"].command, ["/a"]);
    }
}
