//! Applies bundles, prunes what has left them, and looks for drift.
//!
//! An object is written into its bundle's inventory before it is applied, and taken out only once it is gone, so
//! whoever is elected next finishes the work. It has drifted if applying it again would change it. A Job never has:
//! it is started once for each version of its document.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use anyhow::Result;
use ashlar_api::bundle::{Document, unpack};
use ashlar_api::v1::{Bundle, BundleState, BundleStatus, ObjectName};
use ashlar_cluster::curator::kubernetes::{holds_data, is_among};
use ashlar_cluster::curator::{Change, Curator, Edit, Records, WHO, plain};
use ashlar_formats::text::printable;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep};

use crate::client::{Client, Error, Method, escaped, items, text};

const RETRY_AFTER: Duration = Duration::from_secs(5);
const REASON_LENGTH: usize = 400;
/// How often, a second apart, a kind is looked for after its CRD was applied.
const KIND_TRIES: u32 = 15;
/// On a Job, the digest of its document.
const JOB_ANNOTATION: &str = "ashlar/document";
/// How often, a second apart, a Job that is being replaced is looked for.
const JOB_TRIES: u32 = 60;

/// What others stand on comes first, and what can refuse others last.
fn rank(kind: &str) -> u8 {
    match kind {
        "CustomResourceDefinition" => 0,
        "Namespace" => 1,
        "Job" => 3,
        "ValidatingWebhookConfiguration" | "MutatingWebhookConfiguration" | "APIService" => 4,
        _ => 2,
    }
}

/// Without what changes with every write, or by itself.
fn essence(mut object: Value) -> Value {
    object.as_object_mut().map(|object| object.remove("status"));
    for field in ["managedFields", "resourceVersion", "generation"] {
        object["metadata"].as_object_mut().map(|metadata| metadata.remove(field));
    }
    object
}

/// What is remembered of one version of a bundle between rounds.
struct Memory {
    digest: Vec<u8>,
    due: Instant,
    /// By path: the object's version when it was last found right.
    versions: HashMap<String, String>,
}

struct Round<'a> {
    client: &'a Client,
    manager: String,
    /// The API's kinds, by API version.
    kinds: HashMap<String, Value>,
    versions: &'a mut HashMap<String, String>,
    /// The paths of the bundle's objects. Two names may lead to one, if they differ in a namespace that it has not.
    paths: HashSet<String>,
}

/// A Job's key and digest in a bundle's status. None for another kind.
fn job(object: &Value) -> Option<(String, String)> {
    let name = ObjectName::of(object);
    let ["batch", "Job", namespace, name] = name.identity() else { return None };
    Some((format!("{namespace}/{name}"), hex::encode(&Sha256::digest(object.to_string())[..16])))
}

impl Round<'_> {
    /// None if the API has no such kind.
    async fn path(&mut self, object: &ObjectName) -> Result<Option<String>, Error> {
        let version = &object.api_version;
        let root = if version.contains('/') { format!("/apis/{version}") } else { format!("/api/{version}") };
        if !self.kinds.contains_key(version) {
            self.kinds.insert(version.clone(), self.client.get(&root).await?.unwrap_or_default());
        }
        let is_it = |kind: &&Value| text(kind, "/kind") == object.kind && !text(kind, "/name").contains('/');
        Ok(items(&self.kinds[version], "/resources").iter().find(is_it).map(|kind| {
            let namespace = if object.namespace.is_empty() { "default" } else { &object.namespace };
            let scope =
                if kind["namespaced"] == true { format!("/namespaces/{namespace}") } else { String::new() };
            format!("{root}{scope}/{}/{}", text(kind, "/name"), escaped(&object.name))
        }))
    }

    async fn apply(&self, path: &str, object: &Value, more: &str) -> Result<Value, Error> {
        let query = format!("fieldManager={}&force=true&fieldValidation=Strict{more}", self.manager);
        self.client.send(Method::PATCH, &format!("{path}?{query}"), object).await
    }

    /// How the object differs from its document, if it does.
    async fn drift(&mut self, path: &str, object: &Value) -> Result<Option<&'static str>, Error> {
        for _ in 0..3 {
            let Some(live) = self.client.get(path).await? else { return Ok(Some("deleted")) };
            let version = text(&live, "/metadata/resourceVersion").to_owned();
            if self.versions.get(path) == Some(&version) {
                break;
            }
            let applied = self.apply(path, object, "&dryRun=All").await?;
            // Otherwise it changed between the two looks.
            if text(&applied, "/metadata/resourceVersion") == version {
                if essence(applied) != essence(live) {
                    return Ok(Some("edited"));
                }
                self.versions.insert(path.into(), version);
            }
        }
        Ok(None)
    }

    /// Starts a Job, in place of one from another version of its document.
    async fn start_job(&mut self, object: &Value, digest: &str) -> Result<(), Error> {
        let path = self
            .path(&ObjectName::of(object))
            .await?
            .ok_or(Error::Refused(404, "the API has no Jobs".into()))?;
        let mut marked = object.clone();
        marked["metadata"]["annotations"][JOB_ANNOTATION] = digest.into();
        for _ in 0..JOB_TRIES {
            let live = self.client.get(&path).await?;
            let Some(old) = live.filter(|live| live["metadata"]["annotations"][JOB_ANNOTATION] != digest)
            else {
                return self.apply(&path, &marked, "").await.map(drop);
            };
            if old["metadata"]["deletionTimestamp"].is_null() {
                // One that was made without the mark is the same Job if the document fits it.
                if old["metadata"]["annotations"][JOB_ANNOTATION].is_null() {
                    match self.apply(&path, &marked, "").await {
                        Err(error) if error.is(422) => {}
                        answer => return answer.map(drop),
                    }
                }
                let options = json!({"propagationPolicy": "Foreground", "preconditions": {"uid": old["metadata"]["uid"]}});
                self.client.send(Method::DELETE, &path, &options).await?;
            }
            sleep(Duration::from_secs(1)).await;
        }
        Err(Error::Refused(409, "the Job that it replaces has not stopped yet".into()))
    }

    /// Gives the drift that it found. A new version of a bundle is applied without looking.
    async fn reconcile(
        &mut self,
        object: &Value,
        is_new: bool,
        repair: bool,
        patience: &mut u32,
    ) -> Result<Option<&'static str>, Error> {
        let name = ObjectName::of(object);
        let path = loop {
            match self.path(&name).await? {
                Some(path) => break path,
                None if !is_new && !repair => return Ok(Some("deleted")),
                None if *patience == 0 => {
                    let why =
                        format!("the API has no kind {} in {}; add its CRD", name.kind, name.api_version);
                    return Err(Error::Refused(404, why));
                }
                None => *patience -= 1,
            }
            self.kinds.remove(&name.api_version);
            sleep(Duration::from_secs(1)).await;
        };
        self.paths.insert(path.clone());
        let drift = if is_new { None } else { self.drift(&path, object).await? };
        if is_new || drift.is_some() && repair {
            self.apply(&path, object, "").await?;
            if rank(&name.kind) == 0 {
                *patience = KIND_TRIES;
            }
        }
        Ok(drift)
    }

    /// Deletes an object, unless it is by now wholly someone else's.
    async fn prune(&mut self, object: &ObjectName) -> Result<(), Error> {
        let Some(path) = self.path(object).await?.filter(|path| !self.paths.contains(path)) else {
            return Ok(());
        };
        let Some(live) = self.client.get(&path).await? else { return Ok(()) };
        let (managers, is_ours) =
            (items(&live, "/metadata/managedFields"), |entry: &Value| entry["manager"] == *self.manager);
        // A document with nothing but a name leaves no trace of who applied it.
        let is_bare = managers.iter().all(|entry| entry["subresource"] == "status");
        if managers.iter().any(is_ours) || is_bare {
            let options =
                json!({"propagationPolicy": "Background", "preconditions": {"uid": live["metadata"]["uid"]}});
            self.client.send(Method::DELETE, &path, &options).await?;
        }
        Ok(())
    }
}

fn summary(problems: &[String]) -> String {
    let first = printable(problems.first().map_or("", String::as_str));
    let more = if problems.len() > 1 { format!(" (and {} more)", problems.len() - 1) } else { String::new() };
    format!("{}{more}", &first[..first.floor_char_boundary(REASON_LENGTH)])
}

async fn record(curator: &Curator, status: &BundleStatus, event: Option<String>) -> Result<()> {
    let decide = |records: &Records| {
        let Some(bundle) = records.bundles.get(&status.name) else { return Ok(Change::default()) };
        Ok(if bundle.removed && bundle.digest == status.digest && status.inventory.is_empty() {
            Change::of(Edit::DropBundle(status.name.clone()), format!("the bundle {} is gone", status.name))
        } else if event.is_some()
            || records.bundle_statuses.get(&status.name).is_none_or(|old| **old != *status)
        {
            Change { edits: vec![Edit::BundleStatus(status.clone())], event: event.clone() }
        } else {
            Change::default()
        })
    };
    curator.store().change(WHO, decide).await.map(drop).map_err(plain)
}

async fn reconcile_one(
    curator: &Curator,
    mut round: Round<'_>,
    records: &Records,
    bundle: &Bundle,
) -> Result<BundleState> {
    let old = records.bundle_statuses.get(&bundle.name).map(|old| (**old).clone()).unwrap_or_default();

    let mut stale: Vec<_> =
        old.inventory.iter().filter(|it| !is_among(&bundle.objects, it)).cloned().collect();
    let mut status = BundleStatus {
        name: bundle.name.clone(),
        inventory: [&bundle.objects[..], &stale].concat(),
        ..old.clone()
    };
    if status.inventory != old.inventory {
        record(curator, &status, None).await?;
    }

    let mut documents = unpack(&bundle.documents).map_err(anyhow::Error::msg)?;
    documents.sort_by_key(|document| rank(text(&document.object, "/kind")));
    let (is_new, mut failures, mut drifts, mut patience) =
        (old.applied != bundle.digest, Vec::new(), Vec::new(), 0);
    let jobs: BTreeMap<_, _> = documents.iter().filter_map(|document| job(&document.object)).collect();
    status.jobs.retain(|key, _| jobs.contains_key(key));
    for Document { place, object } in &documents {
        let outcome = match job(object) {
            Some((key, digest)) if status.jobs.get(&key) != Some(&digest) => {
                // A bundle that is wholly applied has started its Jobs, whether or not that was noted.
                let started = if is_new { round.start_job(object, &digest).await } else { Ok(()) };
                if started.is_ok() {
                    status.jobs.insert(key, digest);
                    record(curator, &status, None).await?;
                }
                started.map(|()| None)
            }
            Some(_) => Ok(None),
            None => round.reconcile(object, is_new, !bundle.report_only, &mut patience).await,
        };
        match outcome {
            Ok(drift) => drifts.extend(drift.map(|how| format!("{} was {how}", ObjectName::of(object)))),
            Err(Error::Refused(_, why)) => failures.push(format!("{place}: {why}")),
            Err(error) => return Err(error.into()),
        }
    }
    // What an object was to replace stays until that object is there.
    if failures.is_empty() {
        status.applied = bundle.digest.clone();
        stale.sort_by_key(|object| std::cmp::Reverse(rank(&object.kind)));
        for object in &stale {
            let has_moved = records.bundles.values().any(|other| is_among(&other.objects, object));
            let stays = has_moved || (holds_data(object) && !is_among(&bundle.doomed, object));
            match if stays { Ok(()) } else { round.prune(object).await } {
                Ok(()) | Err(Error::Refused(404, _)) => status.inventory.retain(|held| held != object),
                Err(Error::Refused(_, why)) => failures.push(format!("cannot delete {object}: {why}")),
                Err(error) => return Err(error.into()),
            }
        }
    }

    let (state, word, reason) = match (failures.is_empty(), drifts.is_empty() || !bundle.report_only) {
        (false, _) => (BundleState::Failed, "has failed: ", summary(&failures)),
        (true, false) => (BundleState::Drifted, "has drifted: ", summary(&drifts)),
        (true, true) => (BundleState::Ready, "is ready", String::new()),
    };
    let event = if state == BundleState::Ready && !drifts.is_empty() {
        Some(format!("put back in the bundle {}: {}", bundle.name, summary(&drifts)))
    } else {
        (state != old.state() || old.digest != bundle.digest)
            .then(|| format!("the bundle {} {word}{reason}", bundle.name))
    };
    record(
        curator,
        &BundleStatus { state: state.into(), reason, digest: bundle.digest.clone(), ..status },
        event,
    )
    .await?;
    Ok(state)
}

pub async fn reconcile(curator: &Curator, client: &Client) -> Result<()> {
    let mut memories = BTreeMap::<String, Memory>::new();
    loop {
        sleep(Duration::from_millis(500)).await;
        let known = curator.store().current().map_err(plain)?.records;
        let interval = known.kubernetes.drift_interval.0;
        memories.retain(|name, memory| known.bundles.get(name).is_some_and(|it| it.digest == memory.digest));
        for name in known.bundles.keys() {
            let is_early =
                |memory: &Memory| memory.due > Instant::now() && memory.due < Instant::now() + interval;
            if memories.get(name).is_some_and(is_early) {
                continue;
            }
            let records = curator.store().latest().await.map_err(plain)?.records;
            let Some(bundle) = records.bundles.get(name) else { continue };
            let mut versions = memories.remove(name).map(|memory| memory.versions).unwrap_or_default();
            let round = Round {
                client,
                manager: format!("ashlar-bundle-{name}"),
                kinds: HashMap::new(),
                versions: &mut versions,
                paths: HashSet::new(),
            };
            let state = reconcile_one(curator, round, &records, bundle).await?;
            let due = Instant::now()
                + if state == BundleState::Failed { RETRY_AFTER.min(interval) } else { interval };
            memories.insert(name.clone(), Memory { digest: bundle.digest.clone(), due, versions });
        }
    }
}
