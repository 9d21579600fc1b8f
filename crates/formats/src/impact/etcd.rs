//! Which versions of etcd can open each other's data.

use crate::update::version_numbers;

/// Before it, 3.5 does not store that a learner was promoted, and 3.6 then refuses to start (etcd issue 19557).
const FIRST_TO_STORE_PROMOTIONS: [u32; 3] = [3, 5, 20];

/// How to get from the version `from`, if it is known, to `to`, if one update cannot.
pub fn detour(from: Option<&str>, to: &str) -> Option<String> {
    let [to_major, to_minor, _] = version_numbers(to)?;
    let through_3_5 = "first update to an image with etcd 3.5.20 or a later 3.5";
    let Some(from @ [major, minor, _]) = from.and_then(version_numbers) else {
        return ((to_major, to_minor) > (3, 5)).then(|| through_3_5.into());
    };
    if (to_major, to_minor) < (major, minor) {
        Some(format!("etcd cannot go back; keep {major}.{minor}"))
    } else if (to_major, to_minor) > (3, 5) && from < FIRST_TO_STORE_PROMOTIONS {
        Some(through_3_5.into())
    } else if to_major > major || to_minor > minor + 1 {
        Some(format!("first update to an image with etcd {major}.{}", minor + 1))
    } else {
        None
    }
}

#[test]
fn etcd_goes_up_by_one_minor_version_from_one_that_stores_promotions() {
    for (from, to, is_refused) in [
        (Some("3.5.16"), "3.5.21", false),
        (Some("3.5.21"), "3.5.16", false),
        (Some("3.5.16"), "3.6.4", true),
        (Some("3.5.20"), "3.6.4", false),
        (Some("3.5.20"), "3.7.0", true),
        (Some("3.6.4"), "3.5.20", true),
        (None, "3.5.16", false),
        (None, "3.6.0", true),
    ] {
        assert_eq!(detour(from, to).is_some(), is_refused, "{from:?} to {to}");
    }
}
