//! A bundle's documents: what makes one fit to store, and how they are packed.

use std::collections::BTreeMap;
use std::io::Read;

use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::v1::ObjectName;

/// As JSON.
pub const MAX_SIZE: usize = 16 << 20;
/// A request to the cluster holds 1 MiB.
pub const MAX_PACKED_SIZE: usize = 1000 << 10;
pub const MAX_OBJECTS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Document {
    /// "FILE:LINE".
    pub place: String,
    pub object: Value,
}

impl ObjectName {
    pub fn of(object: &Value) -> Self {
        let [api_version, kind, namespace, name] =
            ["/apiVersion", "/kind", "/metadata/namespace", "/metadata/name"]
                .map(|at| object.pointer(at).and_then(Value::as_str).unwrap_or_default().into());
        Self { api_version, kind, namespace, name }
    }

    /// The same under every version of its API, and whether or not the default namespace is named.
    pub fn identity(&self) -> [&str; 4] {
        let group = self.api_version.split_once('/').map_or("", |(group, _)| group);
        [group, &self.kind, if self.namespace == "default" { "" } else { &self.namespace }, &self.name]
    }
}

impl std::fmt::Display for ObjectName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{} {}{slash}{}", self.kind, self.namespace, self.name)
    }
}

fn fault(object: &Value) -> Option<&'static str> {
    let ObjectName { api_version, kind, namespace, name } = ObjectName::of(object);
    let is_part =
        |word: &str| !["", ".", ".."].contains(&word) && word.len() <= 253 && !word.contains(['/', '%']);
    let is_label =
        |word: &str| word.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b"-.".contains(&b));
    let is_unset = |at: &str| object.pointer(at).is_none_or(Value::is_null);
    let holds_texts = |at: &str| {
        is_unset(at)
            || object
                .pointer(at)
                .and_then(Value::as_object)
                .is_some_and(|map| map.values().all(|it| it.is_string() || it.is_null()))
    };
    let rules = [
        (object.is_object(), "this is not a Kubernetes object; give apiVersion, kind and metadata"),
        (
            api_version.splitn(2, '/').all(|part| is_part(part) && is_label(part)),
            "give apiVersion, such as v1 or apps/v1",
        ),
        (is_part(&kind) && kind.bytes().all(|b| b.is_ascii_alphanumeric()), "give kind, such as ConfigMap"),
        (is_part(&name), "give metadata.name: text of up to 253 characters, without / or %"),
        (
            is_unset("/metadata/namespace") || is_part(&namespace) && is_label(&namespace),
            "write metadata.namespace in lower-case letters, digits and -, or leave it out",
        ),
        (
            holds_texts("/metadata/labels") && holds_texts("/metadata/annotations"),
            "the values of labels and annotations are text; put them in quotes",
        ),
        (
            ["/metadata/uid", "/metadata/resourceVersion", "/metadata/managedFields"]
                .into_iter()
                .all(is_unset),
            "remove metadata.uid, resourceVersion and managedFields, which the server sets",
        ),
    ];
    rules.into_iter().find_map(|(holds, problem)| (!holds).then_some(problem))
}

fn check(documents: &[Document]) -> Result<(), String> {
    if documents.len() > MAX_OBJECTS {
        return Err(format!("a bundle has at most {MAX_OBJECTS} objects; split it"));
    }
    let mut seen = BTreeMap::new();
    for Document { place, object } in documents {
        fault(object).map_or(Ok(()), |problem| Err(format!("{place}: {problem}")))?;
        let name = ObjectName::of(object);
        if let Some(first) = seen.insert(name.identity().map(String::from), place) {
            return Err(format!("{place}: {name} is also at {first}; remove one"));
        }
    }
    Ok(())
}

pub fn pack(documents: &[Document]) -> Result<Vec<u8>, String> {
    check(documents)?;
    let (json, mut packed) = (serde_json::to_vec(documents).map_err(|error| error.to_string())?, Vec::new());
    GzEncoder::new(&json[..], Compression::best())
        .read_to_end(&mut packed)
        .map_err(|error| error.to_string())?;
    if json.len() > MAX_SIZE || packed.len() > MAX_PACKED_SIZE {
        let (plain, small) = (MAX_SIZE >> 20, MAX_PACKED_SIZE >> 10);
        return Err(format!("a bundle has at most {plain} MiB, and {small} KiB once compressed; split it"));
    }
    Ok(packed)
}

pub fn unpack(packed: &[u8]) -> Result<Vec<Document>, String> {
    let mut json = Vec::new();
    let read = GzDecoder::new(packed).take(MAX_SIZE as u64).read_to_end(&mut json);
    let documents: Vec<Document> = (read.ok().and_then(|_| serde_json::from_slice(&json).ok()))
        .ok_or("the bundle is damaged or too large; send it with `ashlar cluster apply`")?;
    check(&documents).map(|()| documents)
}
