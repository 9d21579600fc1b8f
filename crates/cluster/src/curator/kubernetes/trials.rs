//! New settings go to one controller and one worker first, and are undone unless those come back. Pure functions.

use std::collections::BTreeSet;

use ashlar_api::v1::{NodeRecord, NodeState, Trial};
use ashlar_formats::cluster::KUBERNETES_CONTROLLER;
use ashlar_formats::kubernetes::{PREFIX, Settings, WORKER};
use ashlar_formats::text::printable;

use crate::curator::records::{Change, Edit, Records};
use crate::curator::rules::{has_role, is_voter};

/// In seconds. It outlasts the time that a program has to start.
const TRIAL_TIME: u64 = 720;
/// These reach no program, or must be the same on every node.
const NEVER_TRIED: [&str; 6] =
    ["label_patterns", "drain_timeout", "drift_interval", "storage_class", "network", "pod_range"];

impl Records {
    pub fn running_trial(&self) -> Option<&Trial> {
        self.trial.as_deref().filter(|trial| trial.failure.is_empty())
    }

    /// The trial that the node `id` takes part in.
    pub fn trial_on(&self, id: &str) -> Option<&Trial> {
        self.running_trial().filter(|trial| trial.nodes.iter().any(|node| node == id))
    }

    /// Kubernetes's settings as the node `id` is to have them.
    pub fn settings_of(&self, id: &str) -> Settings {
        self.trial_on(id).map_or_else(|| (*self.kubernetes).clone(), |trial| Settings::stored(&trial.values))
    }
}

/// None if no node could try them, or if some curator would not know of the trial.
fn volunteers(records: &Records, running: &BTreeSet<String>) -> Vec<String> {
    let knows = |node: &NodeRecord| node.report.as_ref().is_some_and(|report| report.tries_settings);
    if records.nodes.values().any(|node| node.seat.is_some() && !knows(node)) {
        return Vec::new();
    }
    let best = |fits: &dyn Fn(&NodeRecord) -> bool| {
        let able = records.nodes.values().filter(|node| {
            node.state() == NodeState::Up && running.contains(&node.id) && knows(node) && fits(node)
        });
        able.max_by_key(|node| node.report.as_ref().is_some_and(|report| report.ready))
            .map(|node| node.id.clone())
    };
    let controller = best(&|node| has_role(node, KUBERNETES_CONTROLLER) && is_voter(node));
    let nodes: BTreeSet<_> = controller.into_iter().chain(best(&|node| has_role(node, WORKER))).collect();
    nodes.into_iter().collect()
}

/// The edits that bring in `new`, and the nodes that try it first. It takes the place of any earlier trial.
pub fn begin(
    records: &Records,
    new: Settings,
    running: &BTreeSet<String>,
    now: u64,
) -> (Vec<Edit>, Vec<String>) {
    let (old, values) = (records.kubernetes.given(true), new.given(true));
    let mut differing = old.keys().chain(values.keys()).filter(|key| old.get(*key) != values.get(*key));
    let is_risky = differing.any(|key| !NEVER_TRIED.contains(&key.trim_start_matches(PREFIX)));
    let nodes = if is_risky { volunteers(records, running) } else { Vec::new() };
    if nodes.is_empty() {
        return (vec![Edit::Kubernetes(new.into()), Edit::Trial(None)], nodes);
    }
    let trial = Trial {
        number: records.events + 1,
        values,
        nodes: nodes.clone(),
        since: now,
        failure: String::new(),
    };
    (vec![Edit::Trial(Some(trial))], nodes)
}

/// Ends the trial, if its nodes have spoken or its time is up.
pub fn judge(records: &Records, now: u64) -> Option<Change> {
    let trial = records.running_trial()?;
    let verdict = |id: &String| {
        let verdict = records.nodes.get(id)?.report.as_ref()?.verdict.as_ref()?;
        (verdict.trial == trial.number).then_some(&verdict.failure)
    };
    let failed = trial.nodes.iter().find_map(|id| Some((id, verdict(id).filter(|it| !it.is_empty())?)));
    let failure = match (failed, trial.nodes.iter().find(|id| verdict(id).is_none())) {
        (Some((id, why)), _) => format!("on {id}, {}", printable(why)),
        (None, Some(id)) if now.abs_diff(trial.since) > TRIAL_TIME => {
            format!("{id} did not come back within {} minutes", TRIAL_TIME / 60)
        }
        (None, Some(_)) => return None,
        (None, None) => {
            let edits = vec![Edit::Kubernetes(Settings::stored(&trial.values).into()), Edit::Trial(None)];
            return Some(Change { edits, event: Some("the new settings work, and go to every node".into()) });
        }
    };
    let event = format!("undid the new settings: {failure}");
    Some(Change::of(Edit::Trial(Some(Trial { failure, values: Default::default(), ..trial.clone() })), event))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ashlar_api::v1::Verdict;

    use super::*;
    use crate::curator::rules::change_settings;
    use crate::curator::rules::tests::{cluster, id};

    const FLAG: &str = "kubernetes.flags.kubelet.v";

    /// Three controllers and two workers.
    fn set(key: &str) -> Records {
        let mut records = cluster(3);
        for node in records.nodes.values_mut().map(Arc::make_mut) {
            node.roles.push(if node.seat.is_some() { KUBERNETES_CONTROLLER } else { WORKER }.into());
            node.report.as_mut().unwrap().tries_settings = true;
        }
        let running = [0, 1, 3].map(id).into();
        records.apply(&change_settings(&records, &[(key.into(), "2s".into())].into(), &running, 0).unwrap());
        records
    }

    fn have_it(records: &Records) -> Vec<usize> {
        (0..5).filter(|n| records.settings_of(&id(*n)) != Settings::default()).collect()
    }

    fn report(records: &mut Records, n: usize, trial: u64, failure: &str) {
        let node = Arc::make_mut(records.nodes.get_mut(&id(n)).unwrap());
        node.report.as_mut().unwrap().verdict = Some(Verdict { trial, failure: failure.into() });
        records.apply(&judge(records, 1).unwrap_or_default());
    }

    #[test]
    fn a_setting_spreads_only_when_a_controller_and_a_worker_have_come_back() {
        let mut records = set(FLAG);
        report(&mut records, 1, 1, "");
        report(&mut records, 3, 7, "");
        assert_eq!(have_it(&records), [1, 3]);
        report(&mut records, 3, 1, "");
        assert_eq!(have_it(&records).len(), 5);
        assert_eq!(have_it(&set("kubernetes.drift_interval")).len(), 5);
    }

    #[test]
    fn a_failure_or_silence_undoes_it() {
        let (mut failed, mut silent) = (set(FLAG), set(FLAG));
        report(&mut failed, 3, 1, "kubelet exited");
        silent.apply(&judge(&silent, TRIAL_TIME + 1).unwrap());
        for (records, cause) in [(failed, "kubelet exited"), (silent, "did not come back")] {
            assert!(have_it(&records).is_empty() && records.trial.unwrap().failure.contains(cause));
        }
    }
}
