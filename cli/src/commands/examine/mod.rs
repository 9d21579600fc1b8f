//! `ashlar inspect` and `ashlar verify`.

mod show;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use ashlar_image_builder::examine::{self, Outcome, Trusted};
use ashlar_image_builder::progress::Silent;
use serde_json::json;

use super::Context;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what is inside an image, without checking it
    Inspect {
        /// A disk image, qcow2 file, installer, ISO, UKI, netboot folder or disk
        file: PathBuf,
    },
    /// Check every signature and hash in an image
    Verify {
        /// A disk image, qcow2 file, installer, ISO, UKI, netboot folder or disk
        file: PathBuf,
        /// Trust this release.pub or db.crt instead of the project's keys. May be repeated
        #[arg(long, value_name = "FILE")]
        key: Vec<PathBuf>,
    },
}

pub fn run(context: &Context, command: Command) -> Result<ExitCode> {
    match command {
        Command::Inspect { file } => {
            let report = examine::inspect(&file)?;
            print(&if context.json {
                serde_json::to_string_pretty(&report)?
            } else {
                show::report(&report)
            })?;
        }
        Command::Verify { file, key } => {
            let trusted =
                if key.is_empty() { Trusted::of_project(&context.dir)? } else { Trusted::from_files(&key)? };
            let checks = examine::verify(&file, &trusted, &Silent)?;
            let failed = checks.iter().filter(|check| check.outcome == Outcome::Bad).count();
            let result = json!({ "ok": failed == 0, "checks": checks });
            print(&if context.json {
                serde_json::to_string_pretty(&result)?
            } else {
                show::checks(&checks)
            })?;
            if failed > 0 {
                bail!(
                    "{} is not what these keys signed: {failed} of {} checks failed",
                    file.display(),
                    checks.len()
                );
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// A reader that has seen enough, as `head` has, is no error.
fn print(text: &str) -> io::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
