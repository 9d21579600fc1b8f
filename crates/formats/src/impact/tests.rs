use proptest::prelude::*;

use super::*;

/// Each effect, with "!" after those that refuse.
fn harms(change: &Change) -> String {
    let impact = assess(change);
    assert_eq!(impact.check().is_err(), impact.effects.iter().any(|effect| effect.cure.is_some()));
    let word = |effect: &Effect| format!("{:?}{}", effect.harm, if effect.cure.is_some() { "!" } else { "" });
    impact.effects.iter().map(word).collect::<Vec<_>>().join(" ")
}

fn names<T: FromIterator<String>>(words: &str) -> T {
    words.split_whitespace().map(Into::into).collect()
}

#[test]
fn a_config_takes_away_only_what_its_file_speaks_of() {
    let disk = "[[disks]]\nname = 'data'\nmatch.serial = 's'";
    let old: NodeConfig = toml::from_str(&format!("roles = ['db']\n{disk}")).unwrap();
    for (text, facts, expected) in [
        ("hostname = 'a'".to_owned(), "", "Stops! Hides!"),
        ("hostname = 'a'".into(), "member", "Hides!"),
        ("roles = []".into(), "", "Stops Hides!"),
        ("roles = []\ndisks = []".into(), "", "Stops Hides"),
        (format!("roles = ['db']\n{disk}"), "", ""),
        (format!("roles = ['db']\n{disk}"), "unknown", "Ignores!"),
        (format!("roles = ['db']\n{disk}\nmount = '/var/db'"), "covers", "Hides Hides!"),
        (format!("roles = ['db']\n{disk}\nmount = '/var/db'"), "covers move", "Hides Stops"),
    ] {
        let given = |fact: &str, name: &str| names::<Vec<_>>(if facts.contains(fact) { name } else { "" });
        let intent = Intent {
            lists_roles: text.contains("roles"),
            lists_disks: text.contains("disks"),
            move_files: facts.contains("move"),
            ..Intent::default()
        };
        let change = Config {
            old: &old,
            new: &toml::from_str(&text).unwrap(),
            intent,
            unknown_keys: &given("unknown", "firewall"),
            covering: &given("covers", "data"),
            is_member: facts.contains("member"),
        };
        assert_eq!(harms(&Change::Config(change)), expected, "{text} {facts}");
    }
}

#[test]
fn an_update_keeps_an_owner_and_every_running_role() {
    let status = Status { roles: names("web"), ..Status::default() };
    for (owners, role, accepted, expected) in [
        (&[1, 2][..], "web", "httpd", ""),
        (&[2], "web", "", "LocksOut!"),
        (&[1], "db", "", "Stops!"),
        (&[1], "web", "htpd", "Ignores!"),
    ] {
        let offers = Offers {
            owners: owners.iter().map(|byte| PublicKey([*byte; 32])).collect(),
            roles: [(role.into(), names("httpd"))].into(),
            ..Offers::default()
        };
        let (owners, accept_unhealthy) = (&[PublicKey([1; 32])], &names(accepted));
        let change =
            Update { status: &status, owners, offers: Some(&offers), etcd: Etcd::Unasked, accept_unhealthy };
        assert_eq!(harms(&Change::Update(change)), expected);
    }
}

#[test]
fn a_reset_is_refused_while_a_version_is_staged_or_on_trial() {
    let settled = UpdateStatus { previous: Some("1".into()), ..UpdateStatus::default() };
    let staged = UpdateStatus { staged: Some("3".into()), ..UpdateStatus::default() };
    let on_trial = UpdateStatus { on_trial: Some("it has just started".into()), ..settled.clone() };
    assert_eq!([settled, staged, on_trial].map(|it| harms(&Change::Reset(&it))), ["", "Stops!", "Stops!"]);
}

#[test]
fn a_firewall_is_not_lost_to_a_forgetful_config_or_to_an_image_without_its_layer() {
    let (old, new) = (&toml::from_str("[firewall]").unwrap(), &NodeConfig::default());
    for (remove_firewall, expected) in [(false, "Stops!"), (true, "Stops")] {
        let intent = Intent { remove_firewall, ..Intent::default() };
        let change = Config { old, new, intent, unknown_keys: &[], covering: &[], is_member: false };
        assert_eq!(harms(&Change::Config(change)), expected);
    }

    let mut status = Status::default();
    status.config.needs_layers = names("firewall");
    for (layers, expected) in [(Some("base firewall"), ""), (Some("base"), "Ignores!"), (None, "Ignores!")] {
        let offers = layers.map(|layers| Offers { layers: names(layers), ..Offers::default() });
        let change = Update {
            status: &status,
            owners: &[],
            offers: offers.as_ref(),
            etcd: Etcd::Unasked,
            accept_unhealthy: &names(""),
        };
        assert_eq!(harms(&Change::Update(change)), expected);
    }
}

#[test]
fn a_restore_is_refused_while_the_cluster_serves() {
    let of = |serving: &[String]| harms(&Change::Restore(Restore { serving, source: "the backup" }));
    assert_eq!([of(&[]), of(&["a".into()])], ["Destroys Stops", "LosesQuorum! Destroys Stops"]);
}

#[test]
fn a_node_leaves_only_if_the_cluster_can_spare_it_and_its_data_is_spoken_for() {
    let data = ["data".to_owned()];
    let wipe = |disks, wipe_disks| Departure::Decommission { disks, wipe_disks };
    let delete = |is_running, is_wiped| Departure::Delete { is_running, is_wiped };
    for (row, (departure, voters, serving, force, expected)) in [
        (Departure::Reboot, "a b c", "a b c", false, ""),
        (Departure::Reboot, "a b c", "a b", false, "LosesQuorum!"),
        (Departure::Reboot, "a b c", "b c", false, ""),
        (Departure::Reboot, "a b", "a b", false, "LosesQuorum!"),
        (Departure::Reboot, "a b", "a b", true, "LosesQuorum"),
        (Departure::Roles, "a b", "a b", false, ""),
        (Departure::Roles, "a", "a", true, "LosesQuorum!"),
        (Departure::Reset, "a", "a", false, "LosesQuorum! Destroys"),
        (Departure::Reset, "a", "a", true, "LosesQuorum Destroys"),
        (wipe(Some(&[]), None), "b", "b", false, "Destroys"),
        (wipe(Some(&data), None), "b", "b", false, "Destroys Leaves!"),
        (wipe(Some(&data), Some(false)), "b", "b", false, "Destroys Leaves"),
        (wipe(Some(&data), Some(true)), "b", "b", false, "Destroys Destroys"),
        (wipe(None, Some(true)), "b", "b", false, "Destroys Leaves!"),
        (delete(true, false), "b", "b", false, "Leaves!"),
        (delete(true, false), "b", "b", true, "Leaves"),
        (delete(false, false), "b", "b", false, "Leaves"),
        (delete(true, true), "b", "b", false, ""),
    ]
    .into_iter()
    .enumerate()
    {
        let quorum = Quorum { voters: names(voters), serving: names(serving) };
        let change = Membership { node: "a", departure, roles: &[], quorum: Some(&quorum), force };
        assert_eq!(harms(&Change::Membership(change)), expected, "row {row}");
    }
}

proptest! {
    #[test]
    fn a_voter_is_spared_exactly_when_a_majority_stays(
        voters in prop::collection::btree_set("[a-g]", 1..8),
        serving in prop::collection::btree_set("[a-g]", 0..8),
    ) {
        let (node, seats) = (voters.first().unwrap().clone(), voters.len());
        let up = voters.intersection(&serving).filter(|voter| **voter != node).count();
        let quorum = Quorum { voters, serving };
        prop_assert_eq!(quorum.can_spare(&node, Absence::KeepsSeat).is_ok(), up > seats / 2);
        prop_assert_eq!(quorum.can_spare(&node, Absence::LeavesEtcd).is_ok(), up > (seats - 1) / 2);
    }
}

#[test]
fn a_mirrored_node_takes_no_version_that_knows_no_mirrors() {
    let mut status = Status::default();
    let takes = |status: &Status, mirrors: Option<bool>| {
        let offers = mirrors.map(|mirrors| Offers { mirrors, ..Offers::default() });
        let update = Update {
            etcd: Etcd::Unasked,
            status,
            owners: &[],
            offers: offers.as_ref(),
            accept_unhealthy: &BTreeSet::new(),
        };
        assess(&Change::Update(update)).check().is_ok()
    };
    assert!(takes(&status, None));
    status.storage.disk_mirrors.insert("db".into(), Default::default());
    assert_eq!([None, Some(false), Some(true)].map(|mirrors| takes(&status, mirrors)), [false, false, true]);
}
