//! The keys of the nodes that this user has met, and the rule for trusting the key that a node shows.
//!
//! A pinned key is replaced only on the operator's word, and never by a temporary one.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ashlar_api::identity::NodeKey;
use serde::{Deserialize, Serialize};

use super::terminal::{IfThere, write_private};
use crate::vm::host::xdg_folder;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    pub fingerprint: String,
    /// The operator has compared it with the node's console.
    pub confirmed: bool,
}

#[derive(Serialize, Deserialize)]
struct Known {
    format: u32,
    /// By host and port.
    nodes: BTreeMap<String, Pin>,
}

fn path() -> Result<PathBuf> {
    Ok(xdg_folder("XDG_STATE_HOME", ".local/state")?.join("known-nodes.json"))
}

fn read() -> Result<Known> {
    let path = path()?;
    let read = || match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Ok(Known { format: FORMAT, nodes: BTreeMap::new() })
        }
        text => {
            let known: Known = serde_json::from_str(text?.trim_start_matches('\u{feff}'))?;
            ensure!(known.format == FORMAT, "a newer version of ashlar wrote it");
            Ok(known)
        }
    };
    read().with_context(|| format!("cannot read the pinned keys; mend or remove {}", path.display()))
}

pub fn get(node: &str) -> Result<Option<Pin>> {
    Ok(read()?.nodes.remove(node))
}

/// None forgets the node. Many commands may do this at once.
pub fn set(node: &str, pin: Option<Pin>) -> Result<()> {
    let path = path()?;
    let folder = path.parent().context("the pinned keys have no folder")?;
    let lock = fs::create_dir_all(folder).and_then(|()| File::open(folder));
    let _lock = lock
        .and_then(|lock| lock.lock().map(|()| lock))
        .with_context(|| format!("cannot use {}", folder.display()))?;
    let mut known = read()?;
    match pin {
        Some(pin) => known.nodes.insert(node.into(), pin),
        None => known.nodes.remove(node),
    };
    write_private(&path, serde_json::to_string_pretty(&known)?.as_bytes(), IfThere::Replace)
}

/// How sure a command must be of the node's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Certainty {
    Pinned,
    /// For a command that sends a secret.
    Confirmed,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Trusted,
    /// Ask the operator if one is there; otherwise go on, and pin the key as unconfirmed.
    FirstContact,
    /// Go on only if the operator confirms the key.
    Unconfirmed,
    /// As `Unconfirmed`, and another key was pinned.
    Changed,
}

pub fn judge(shown: &NodeKey, pin: Option<&Pin>, needed: Certainty) -> Verdict {
    match (pin, needed) {
        (Some(pin), _) if pin.fingerprint != shown.fingerprint.to_string() => Verdict::Changed,
        (Some(Pin { confirmed: true, .. }), _) | (Some(_), Certainty::Pinned) => Verdict::Trusted,
        (_, Certainty::Confirmed) => Verdict::Unconfirmed,
        (None, Certainty::Pinned) => Verdict::FirstContact,
    }
}

#[cfg(test)]
mod tests {
    use ashlar_formats::signed::PublicKey;

    use super::*;

    #[test]
    fn a_secret_goes_only_to_a_confirmed_key_whatever_the_node_claims() {
        let pin = |seed, confirmed| Some(Pin { fingerprint: PublicKey([seed; 32]).fingerprint(), confirmed });
        for temporary in [false, true] {
            let shown = NodeKey { fingerprint: PublicKey([1; 32]).into(), temporary };
            for (pin, verdicts) in [
                (None, [Verdict::FirstContact, Verdict::Unconfirmed]),
                (pin(1, false), [Verdict::Trusted, Verdict::Unconfirmed]),
                (pin(1, true), [Verdict::Trusted, Verdict::Trusted]),
                (pin(2, true), [Verdict::Changed, Verdict::Changed]),
            ] {
                let needs = [Certainty::Pinned, Certainty::Confirmed];
                assert_eq!(needs.map(|needed| judge(&shown, pin.as_ref(), needed)), verdicts, "{pin:?}");
            }
        }
    }
}
