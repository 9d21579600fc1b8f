use std::collections::BTreeSet;
use std::process::Command;

use ashlar_formats::units::GIB;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::Table;

fn half() -> Partition {
    let mut table = Table::data(512, GIB, "db", [1, u128::MAX].map(Uuid::from_u128));
    table.make_half(1);
    table.encode(GIB).expect("the reserve fits behind the last partition");
    Partition { start: 0, ..table.partitions.remove(0) }
}

fn pair() -> [Superblock; 2] {
    Superblock::pair(half().mirror().unwrap(), [7, 8].map(Uuid::from_u128), "db", 1_700_000_000)
}

/// What the kernel writes when a half runs without the other.
fn alone(half: &Superblock) -> Superblock {
    let own = |(number, role): (u32, &u16)| if number == half.number { *role } else { SPARE };
    Superblock { roles: (0..).zip(&half.roles).map(own).collect(), events: half.events + 1, ..half.clone() }
}

#[test]
fn mdadm_accepts_what_is_written() {
    let [first, second] = pair();
    let lone = Superblock::first(first.array, first.device, "db", 1_700_000_000);
    for (superblock, role, array) in [
        (first.spare(Uuid::max()), "spare", ".."),
        (second, "Active device 1", "AA"),
        (lone, "Active device 0", "A."),
    ] {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(half().size).unwrap();
        superblock.write(&mut file, &half(), |_| Ok(())).unwrap();
        assert_eq!(Superblock::read(&mut file, &half()).unwrap(), Some(superblock));
        let output = Command::new("mdadm").arg("--examine").arg(file.path()).output();
        let output = output.expect("scripts/test-tools provides mdadm");
        assert!(output.status.success(), "{output:?}");
        let said = String::from_utf8(output.stdout).unwrap();
        let (role, array) = (format!("Device Role : {role}"), format!("Array State : {array}"));
        for part in ["Version : 1.0", "Raid Level : raid1", "- correct", "Internal Bitmap", &role, &array] {
            assert!(said.contains(part), "{part:?} is not in {said}");
        }
    }
}

#[test]
fn only_a_half_that_never_ran_alone_is_overwritten() {
    let [a, b] = pair();
    let (a_alone, b_alone, spare) = (alone(&a), alone(&b), a.spare(Uuid::max()));
    let [later, much_later] = [1, 2].map(|more| Superblock { events: a.events + more, ..a.clone() });
    let filling = Superblock { is_recovering: true, ..b.clone() };
    let b_for_long = Superblock { events: 900, ..b_alone.clone() };
    for (halves, verdict) in [
        (vec![&later, &b], Verdict::Run(vec![0, 1])),
        (vec![&b], Verdict::Run(vec![0])),
        (vec![&b, &a_alone], Verdict::Run(vec![1])),
        (vec![&b, &much_later], Verdict::Run(vec![1])),
        (vec![&later, &b_alone], Verdict::Run(vec![1])),
        (vec![&filling, &a], Verdict::Run(vec![1, 0])),
        (vec![&spare, &a_alone], Verdict::Run(vec![1])),
        (vec![&a_alone, &b_alone], Verdict::Diverged(vec![0, 1])),
        (vec![&a_alone, &b_for_long], Verdict::Diverged(vec![0, 1])),
        (vec![&a, &a], Verdict::Diverged(vec![0, 1])),
        (vec![&filling, &spare], Verdict::Incomplete),
    ] {
        assert_eq!(judge(&halves), verdict, "{halves:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn a_changed_byte_is_noticed(place in 0..ROLES + 4, change in 1..=255u8) {
        let mut bytes = pair()[0].encode(&half()).unwrap();
        bytes[place] ^= change;
        prop_assert_eq!(Superblock::parse(&bytes, &half()), None);
    }

    /// Each step is a boot with one disk or with both, which writes once and fills the half that is behind.
    #[test]
    fn no_order_of_boots_loses_a_write(steps in prop::collection::vec(0..3usize, 1..12)) {
        let (mut halves, mut writes) = (pair(), [BTreeSet::new(), BTreeSet::new()]);
        for (write, step) in steps.into_iter().enumerate() {
            if step < 2 {
                halves[step] = alone(&halves[step]);
                writes[step].insert(write);
                continue;
            }
            match judge(&[&halves[0], &halves[1]]) {
                Verdict::Run(current) => {
                    let (leader, other) = (current[0], 1 - current[0]);
                    prop_assert!(writes[leader].is_superset(&writes[other]));
                    prop_assert_eq!(current.len() == 2, writes[0] == writes[1]);
                    writes[leader].insert(write);
                    writes[other] = writes[leader].clone();
                    let events = halves[leader].events + 2;
                    halves = pair().map(|half| Superblock { events, ..half });
                }
                _ => prop_assert!(!writes[0].is_subset(&writes[1]) && !writes[1].is_subset(&writes[0])),
            }
        }
    }
}
