//! Elects one controller, by a Lease in Kubernetes. No two clocks are compared: a Lease is free once it has not
//! changed for a while, and its holder gives up well before that.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::client::{Client, Method, text};

pub const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";

#[derive(Clone, Copy)]
pub struct Terms {
    pub name: &'static str,
    pub free_after: Duration,
}

impl Terms {
    pub fn renew_every(self) -> Duration {
        self.free_after / 5
    }

    /// The longest that a renewal may take.
    pub fn renew_limit(self) -> Duration {
        self.free_after * 3 / 5
    }
}

pub struct Lease<'a> {
    client: &'a Client,
    terms: Terms,
    object: Value,
}

impl Lease<'_> {
    /// Fails if anyone else has written it since it was read.
    async fn write(&mut self) -> Result<(), crate::client::Error> {
        let version = text(&self.object, "/metadata/resourceVersion").to_owned();
        let (method, path) = if version.is_empty() {
            (Method::POST, LEASES.into())
        } else {
            (Method::PUT, format!("{LEASES}/{}", self.terms.name))
        };
        // A write that changed nothing would leave the version as it is.
        self.object["metadata"]["annotations"] = json!({"follows": version});
        self.object = self.client.send(method, &path, &self.object).await?;
        Ok(())
    }

    /// After an error, another may soon be elected.
    pub async fn renew(&mut self) -> Result<()> {
        Ok(timeout(self.terms.renew_limit(), self.write())
            .await
            .context("the lease was not renewed in time")??)
    }

    /// Returns only with an error.
    pub async fn hold(&mut self) -> Result<()> {
        loop {
            sleep(self.terms.renew_every()).await;
            self.renew().await?;
        }
    }

    /// Lets another be elected at once.
    pub async fn release(mut self) -> Result<()> {
        self.object["spec"]["holderIdentity"] = "".into();
        self.renew().await
    }
}

pub async fn win<'a>(client: &'a Client, terms: Terms, id: &str) -> Result<Lease<'a>> {
    let Terms { name, free_after } = terms;
    let mut seen = (Value::Null, Instant::now());
    loop {
        let found = client.get(&format!("{LEASES}/{name}")).await?;
        let object = found.unwrap_or_else(|| json!({"metadata": {"name": name}}));
        if seen.0 != object {
            seen = (object.clone(), Instant::now());
        }
        if ["", id].contains(&text(&object, "/spec/holderIdentity")) || seen.1.elapsed() > free_after {
            let mut lease = Lease { client, terms, object };
            lease.object["spec"] =
                json!({"holderIdentity": id, "leaseDurationSeconds": free_after.as_secs()});
            match lease.write().await {
                Err(error) if error.is(409) || error.is(404) => {}
                written => return Ok(written.map(|()| lease)?),
            }
        }
        sleep(terms.renew_every() / 2).await;
    }
}
