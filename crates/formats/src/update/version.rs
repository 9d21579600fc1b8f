//! Which of two versions is the older.

use std::cmp::Ordering;

/// The major, minor and patch numbers of a program's version, such as "v3.5.16" or Debian's "1:1.7.24~ds1-6".
pub fn version_numbers(version: &str) -> Option<[u32; 3]> {
    let upstream = version.split_once(':').map_or(version, |(_, rest)| rest).trim_start_matches('v');
    let end = upstream.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(upstream.len());
    let mut numbers = upstream[..end].split('.').map(|number| number.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next().flatten().unwrap_or(0)])
}

/// In the order in which they sort.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Part<'a> {
    Before,
    End,
    Word(&'a str),
    /// Without leading zeros, and with its length first.
    Number(usize, &'a str),
}

fn parts(version: &str) -> Vec<Part<'_>> {
    let mut rest = version
        .strip_prefix('v')
        .filter(|it| it.starts_with(|c: char| c.is_ascii_digit()))
        .unwrap_or(version);
    let mut parts = Vec::new();
    while let Some(first) = rest.chars().next() {
        let is_alike = |c: char| c.is_alphanumeric() && c.is_ascii_digit() == first.is_ascii_digit();
        let length = if first.is_alphanumeric() {
            rest.find(|c| !is_alike(c)).unwrap_or(rest.len())
        } else {
            first.len_utf8()
        };
        let (run, after) = rest.split_at(length);
        let digits = run.trim_start_matches('0');
        parts.extend(match first {
            '0'..='9' => Some(Part::Number(digits.len(), digits)),
            '~' => Some(Part::Before),
            '-' if after.starts_with(char::is_alphabetic) => Some(Part::Before),
            _ => first.is_alphanumeric().then_some(Part::Word(run)),
        });
        rest = after;
    }
    parts.push(Part::End);
    parts
}

/// Numbers compare as numbers, and 2~rc1 and 2-rc1 come before 2.
pub fn compare_versions(one: &str, other: &str) -> Ordering {
    parts(one).cmp(&parts(other))
}

#[test]
fn versions_sort_as_people_expect() {
    let rising =
        ["0.9", "1~a", "1-rc2", "1-rc10", "1", "1a", "1.2", "v1.10", "1.10-1", "2", "2026.01.05", "2026.1.6"];
    for (index, one) in rising.iter().enumerate() {
        for (other_index, other) in rising.iter().enumerate() {
            assert_eq!(compare_versions(one, other), index.cmp(&other_index), "{one} {other}");
        }
    }
}
