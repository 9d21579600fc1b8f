//! Reports as tables for people. Every cell comes from the file, so every cell is made printable.

use ashlar_formats::text::printable;
use ashlar_formats::units::ByteSize;
use ashlar_image_builder::examine::{Check, Outcome, Report, Usage};

/// Rows in columns, indented under `title` if there is one. Nothing if there are no rows.
fn table<const N: usize>(title: Option<&str>, rows: impl IntoIterator<Item = [String; N]>) -> Option<String> {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell).into_owned())).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count().min(200)).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{}{}", if title.is_some() { "  " } else { "" }, cells.join("  ").trim_end())
    };
    let lines: Vec<_> = title.map(str::to_owned).into_iter().chain(rows.iter().map(line)).collect();
    (!rows.is_empty()).then(|| lines.join("\n"))
}

fn size(bytes: u64) -> String {
    format!("{:>10}", ByteSize(bytes).to_string())
}

fn facts<'a>(
    facts: impl IntoIterator<Item = (&'a str, Option<String>)>,
) -> impl Iterator<Item = [String; 2]> {
    facts.into_iter().filter_map(|(name, fact)| Some([name.into(), fact.filter(|fact| !fact.is_empty())?]))
}

pub fn report(report: &Report) -> String {
    let (root, signers) = (report.root.as_ref(), &report.signers);
    let summary = facts([
        ("Image", Some(format!("{} {} ({})", report.name, report.version, report.kind))),
        ("Date", report.date.clone()),
        ("Layers", root.map(|root| root.layers.join(", "))),
        ("Roles", root.map(|root| root.roles.join(", "))),
        ("Kernel", Some(report.kernel.clone())),
        ("Command line", Some(report.cmdline.clone())),
        ("Root hash", report.root_hash.map(|hash| hash.to_string())),
        (
            "Root",
            root.map(|root| {
                let (files, stored) = (ByteSize(root.files_size), ByteSize(root.size));
                let compression = format!("{:?}", root.compression).to_lowercase();
                format!("{} files, {files}; {stored} with {compression} and the hash tree", root.files)
            }),
        ),
        ("PCR 11", Some(report.pcr11.clone())),
        ("Sector size", report.sector_size.map(|bytes| bytes.to_string())),
    ]);
    let keys = facts([
        ("Secure Boot", signers.secure_boot.clone().or(Some("not signed".into()))),
        ("", signers.secure_boot_sha256.clone()),
        ("PCR policy", signers.pcr_policy.clone()),
        ("Release", signers.release.clone()),
        ("Owners", root.map(|root| root.owners.join(", "))),
    ]);
    let partitions = report.partitions.iter().map(|partition| {
        let start = format!("at {}", ByteSize(partition.start));
        [
            partition.number.to_string(),
            partition.name.clone(),
            size(partition.size),
            start,
            partition.guid.to_string(),
        ]
    });
    let packages = root.iter().flat_map(|root| &root.packages).map(|package| {
        [size(package.bytes), package.source.clone(), package.name.clone(), package.version.clone()]
    });
    let usage = |usage: &Usage| [size(usage.stored), size(usage.size), usage.path.clone()];
    let tables = [
        table(None, summary),
        table(Some("Keys, as claimed (`ashlar verify` checks them)"), keys),
        table(Some("Partitions"), partitions),
        table(Some("Boot files"), report.boot_files.iter().map(|(path, &bytes)| [size(bytes), path.clone()])),
        table(
            Some("In the UKI"),
            report.uki_sections.iter().map(|(&name, &bytes)| [size(bytes), name.into()]),
        ),
        table(Some("Packages"), packages),
        table(
            Some("Largest folders (stored, unpacked)"),
            root.iter().flat_map(|root| &root.largest_folders).map(usage),
        ),
        table(
            Some("Largest files (stored, unpacked)"),
            root.iter().flat_map(|root| &root.largest_files).map(usage),
        ),
    ];
    tables.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

pub fn checks(checks: &[Check]) -> String {
    let row = |check: &Check| {
        let outcome = match check.outcome {
            Outcome::Good => "ok",
            Outcome::Unchecked => "--",
            Outcome::Bad => "FAILED",
        };
        [outcome.into(), check.what.clone(), check.detail.clone()]
    };
    table(None, checks.iter().map(row)).unwrap_or_default()
}
