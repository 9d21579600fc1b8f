//! What a change would stop, hide, destroy or cut off, and whether it may go ahead. Pure functions.
//!
//! The node or the curator asks before it acts, so every client is covered. The command shows the same answer, and
//! `--dry-run` stops there.

mod etcd;
mod quorum;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::quorum::{Absence, Quorum};
use crate::cluster::CONSENSUS_MEMBER;
use crate::node_config::{Intent, NodeConfig};
use crate::signed::PublicKey;
use crate::status::Status;
use crate::update::{Offers, UpdateStatus};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Harm {
    Stops,
    Hides,
    Destroys,
    LosesQuorum,
    LocksOut,
    /// Something that was asked for would not be done.
    Ignores,
    /// Data stays where the operator may not expect it.
    Leaves,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Effect {
    pub harm: Harm,
    pub what: String,
    /// If this effect forbids the change: how to get past it.
    pub cure: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Impact {
    pub effects: Vec<Effect>,
}

/// The effects that forbid a change.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

pub enum Change<'a> {
    Config(Config<'a>),
    Update(Update<'a>),
    Restore(Restore<'a>),
    Membership(Membership<'a>),
    /// A factory reset, as far as the node's update goes. What it means for a cluster is a [`Departure`].
    Reset(&'a UpdateStatus),
}

pub struct Config<'a> {
    pub old: &'a NodeConfig,
    pub new: &'a NodeConfig,
    pub intent: Intent,
    /// Keys of the new config that the node's version lacks.
    pub unknown_keys: &'a [String],
    /// The new config's disks whose mount points hold files now.
    pub covering: &'a [String],
    /// The cluster gives the node its roles, so the config's do not count.
    pub is_member: bool,
}

pub struct Update<'a> {
    pub status: &'a Status,
    /// The owner keys that the node trusts now, as far as they are known.
    pub owners: &'a [PublicKey],
    pub offers: Option<&'a Offers>,
    pub etcd: Etcd<'a>,
    pub accept_unhealthy: &'a BTreeSet<String>,
}

/// The version of etcd that a node has before an update.
#[derive(Clone, Copy)]
pub enum Etcd<'a> {
    /// None if its image does not say.
    Version(Option<&'a str>),
    /// The caller cannot ask, and leaves it to the node.
    Unasked,
}

pub struct Restore<'a> {
    /// The cluster's curators that have a quorum now.
    pub serving: &'a [String],
    /// What is restored, in words.
    pub source: &'a str,
}

/// One node leaves, for a while or for good, wholly or in part.
pub struct Membership<'a> {
    pub node: &'a str,
    pub departure: Departure<'a>,
    /// The roles that it would stop running.
    pub roles: &'a [String],
    /// None if it keeps its vote, or has none.
    pub quorum: Option<&'a Quorum>,
    /// The operator has given the flag that overrides this departure's refusal.
    pub force: bool,
}

#[derive(Clone, Copy)]
pub enum Departure<'a> {
    Roles,
    Reboot,
    Reset,
    /// `disks` is None if the node does not say which it has, and `wipe_disks` if the operator does not say.
    Decommission {
        disks: Option<&'a [String]>,
        wipe_disks: Option<bool>,
    },
    Delete {
        is_running: bool,
        is_wiped: bool,
    },
}

pub fn assess(change: &Change) -> Impact {
    let mut impact = Impact::default();
    match change {
        Change::Config(config) => impact.of_config(config),
        Change::Update(update) => impact.of_update(update),
        Change::Restore(restore) => impact.of_restore(restore),
        Change::Membership(membership) => impact.of_membership(membership),
        Change::Reset(update) => impact.of_reset(update),
    }
    impact
}

impl Impact {
    /// Fails if any effect forbids the change.
    pub fn check(&self) -> Result<(), Refusal> {
        let refused: Vec<_> =
            self.effects.iter().filter(|it| it.cure.is_some()).map(Effect::to_string).collect();
        if refused.is_empty() { Ok(()) } else { Err(Refusal(refused.join(". Also, "))) }
    }

    fn add(&mut self, harm: Harm, what: String, cure: Option<&str>) {
        self.effects.push(Effect { harm, what, cure: cure.map(Into::into) });
    }

    fn of_config(&mut self, &Config { old, new, intent, unknown_keys, covering, is_member }: &Config) {
        for key in unknown_keys {
            let what = format!("the node's version does not know the key {key}");
            self.add(Harm::Ignores, what, Some("update the node first, or take the key out"));
        }

        let stopped: Vec<_> = old.roles.iter().filter(|role| !new.roles.contains(role)).cloned().collect();
        if !stopped.is_empty() && !is_member {
            // A config that joins may not list roles: its ticket has them.
            let is_meant = intent.lists_roles || new.cluster.join.is_some();
            let cure =
                format!("the file has no `roles`: write roles = {:?} to keep them, or roles = []", old.roles);
            self.add(
                Harm::Stops,
                format!("the role {} would stop", stopped.join(", ")),
                (!is_meant).then_some(&cure),
            );
        }

        let is_reconfigured = |name: &&String| old.services.get(*name) != new.services.get(*name);
        for name in
            old.services.keys().chain(new.services.keys()).filter(is_reconfigured).collect::<BTreeSet<_>>()
        {
            self.add(Harm::Stops, format!("the service {name} would restart with other settings"), None);
        }
        if old.timezone != new.timezone {
            self.add(Harm::Stops, "every service would restart in the other time zone".into(), None);
        }
        if old.firewall.is_some() && new.firewall.is_none() {
            let cure = "the file has no [firewall]: repeat that table to keep it, or give --remove-firewall";
            let what = "the firewall would be removed, and every port open".into();
            self.add(Harm::Stops, what, (!intent.remove_firewall).then_some(cure));
        }

        for disk in &old.disks {
            if !new
                .disks
                .iter()
                .any(|kept| kept.name == disk.name && kept.mount_point() == disk.mount_point())
            {
                let what = format!(
                    "the disk {} would be unmounted from {}",
                    disk.name,
                    disk.mount_point().display()
                );
                let cure =
                    "the file has no `disks`: repeat its [[disks]] table to keep it, or write disks = []";
                self.add(Harm::Hides, what, (!intent.lists_disks).then_some(cure));
            }
        }

        for disk in new.disks.iter().filter(|disk| covering.contains(&disk.name)) {
            let (name, folder) = (&disk.name, disk.mount_point().display().to_string());
            if intent.move_files {
                self.add(
                    Harm::Stops,
                    format!("services would stop while {folder} moves onto the disk {name}"),
                    None,
                );
            } else {
                let what = format!("the disk {name} would hide the files in {folder}");
                self.add(Harm::Hides, what, Some("give --move-files to move them onto it"));
            }
        }
    }

    fn of_update(&mut self, &Update { status, owners, offers, etcd, accept_unhealthy }: &Update) {
        if let Some(staged) = &status.update.staged {
            self.add(Harm::Destroys, format!("the staged version {staged} would be dropped"), None);
        } else if let Some(previous) = &status.update.previous {
            self.add(
                Harm::Destroys,
                format!("version {previous}, in the other slot, would be overwritten"),
                None,
            );
        }
        let is_offered = |layer: &&String| offers.is_some_and(|offers| offers.layers.contains(*layer));
        for layer in status.config.needs_layers.iter().filter(|layer| !is_offered(layer)) {
            let what = format!("it lacks the layer {layer}, which the node's config needs");
            self.add(
                Harm::Ignores,
                what,
                Some("add that to `include`, or first apply a config that does without"),
            );
        }
        if status.storage.has_mirror() && !offers.is_some_and(|offers| offers.mirrors) {
            let what = "it knows no mirrors, and could not open this node's mirrored disks".into();
            self.add(Harm::Hides, what, Some("build it again with this release of ashlar"));
        }
        let Some(offers) = offers else { return };

        if !owners.is_empty() && !owners.iter().any(|owner| offers.owners.contains(owner)) {
            let what = "it trusts none of the owner keys that the node trusts now".into();
            self.add(
                Harm::LocksOut,
                what,
                Some("list the present key in keys/owner.pub too, and build again"),
            );
        }
        for role in status.roles.iter().filter(|role| !offers.roles.contains_key(*role)) {
            let what = format!("it lacks the role {role}, which the node runs");
            self.add(
                Harm::Stops,
                what,
                Some("take that role from the node first, or put it back in the image"),
            );
        }
        if let (Etcd::Version(from), Some(to)) = (etcd, &offers.etcd)
            && status.roles.iter().any(|role| role == CONSENSUS_MEMBER)
            && let Some(cure) = etcd::detour(from, to)
        {
            let what =
                format!("its etcd {to} would not start on the data of {}", from.unwrap_or("the node's"));
            self.add(Harm::LosesQuorum, what, Some(&cure));
        }
        let exists = |name: &String| {
            status.services.contains_key(name)
                || status.network.links.iter().any(|link| link.name == *name)
                || offers.roles.values().any(|services| services.contains(name))
        };
        for name in accept_unhealthy.iter().filter(|name| !exists(name)) {
            let what = format!("--accept-unhealthy names {name:?}, which is no service and no link");
            self.add(Harm::Ignores, what, Some("`ashlar node status` lists them"));
        }
    }

    /// A version is judged against how the node was before its update, which a node that was reset no longer is.
    fn of_reset(&mut self, update: &UpdateStatus) {
        if update.on_trial.is_some() {
            let what = "the running version is on trial, and a reset could make it fail".into();
            self.add(
                Harm::Stops,
                what,
                Some("wait until it is kept, or go back with `ashlar node rollback`"),
            );
        } else if let Some(staged) = &update.staged {
            let what = format!("version {staged} is staged, and a reset could make it fail its trial");
            let cure = "reboot and wait until it is kept, or drop it with `ashlar node rollback`";
            self.add(Harm::Stops, what, Some(cure));
        }
    }

    fn of_restore(&mut self, &Restore { serving, source }: &Restore) {
        if !serving.is_empty() {
            let what = format!(
                "the cluster is serving, at {}, so a restore would make a second one",
                serving.join(", ")
            );
            let cure = "a restore is for a cluster that has lost its quorum for good; to test a backup, give --dry-run \
                        and no --node";
            self.add(Harm::LosesQuorum, what, Some(cure));
        }
        self.add(Harm::Destroys, format!("every change that is not in {source} would be lost"), None);
        self.add(Harm::Stops, "every ticket would be revoked".into(), None);
    }

    fn of_membership(&mut self, &Membership { node, departure, roles, quorum, force }: &Membership) {
        let (absence, flag) = match departure {
            Departure::Reboot => (Absence::KeepsSeat, Some("--allow-outage")),
            Departure::Reset => (Absence::KeepsSeat, Some("--force")),
            _ => (Absence::LeavesEtcd, None),
        };
        if let Some(Err((what, cure))) = quorum.map(|quorum| quorum.can_spare(node, absence)) {
            let cure = flag.map_or(cure.clone(), |flag| format!("{cure}, or give {flag}"));
            self.add(Harm::LosesQuorum, what, (!force || flag.is_none()).then_some(&cure));
        }
        if !roles.is_empty() {
            self.add(Harm::Stops, format!("{node} would stop running {}", roles.join(", ")), None);
        }

        let destroys_state = format!("everything in /var on {node} would be destroyed");
        match departure {
            Departure::Roles | Departure::Reboot | Departure::Delete { is_wiped: true, .. } => {}
            Departure::Reset => self.add(Harm::Destroys, destroys_state, None),
            Departure::Decommission { disks, wipe_disks } => {
                self.add(Harm::Destroys, destroys_state, None);
                self.of_data_disks(node, disks, wipe_disks);
            }
            Departure::Delete { is_running, .. } => {
                let cure = "it is running: wipe it with `ashlar cluster decommission`, or give --force";
                let what = format!("{node} would be shut out for good, with its data still on it");
                self.add(Harm::Leaves, what, (is_running && !force).then_some(cure));
            }
        }
    }

    fn of_data_disks(&mut self, node: &str, disks: Option<&[String]>, wipe: Option<bool>) {
        let named = match disks {
            Some([]) => return,
            Some(names) => format!("the data disk {} of {node}", names.join(", ")),
            None => format!("any data disk of {node}"),
        };
        let stays = format!("{named} would not be erased");
        match (disks, wipe) {
            (_, Some(false)) => self.add(Harm::Leaves, stays, None),
            (Some(_), Some(true)) => self.add(Harm::Destroys, format!("{named} would be erased"), None),
            (Some(_), None) => {
                self.add(Harm::Leaves, stays, Some("give --disks to erase it, or --keep-disks"))
            }
            (None, _) => self.add(
                Harm::Leaves,
                stays,
                Some("its version cannot do that; update it, or give --keep-disks"),
            ),
        }
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.what)?;
        self.cure.iter().try_for_each(|cure| write!(f, "; {cure}"))
    }
}
