//! Follows what the cluster wants of this node, and saves it.

use std::sync::Arc;

use anyhow::Result;
use ashlar_api::tonic::Status;
use ashlar_api::v1::{Assignment, Nothing, SavedMembership};

use super::connection::Client;
use super::{Agent, directory, promptly, set_log_level};

pub async fn run(agent: Arc<Agent>) -> Result<()> {
    agent.link.keep_using(|client| follow(&agent, client)).await
}

async fn follow(agent: &Agent, mut client: Client) -> Result<Status> {
    let mut assignments = match promptly(client.watch_assignment(Nothing {})).await {
        Ok(assignments) => assignments,
        Err(status) => return Ok(status),
    };
    loop {
        // The connection's own pings end this wait if the curator has gone.
        let assignment: Assignment = match assignments.message().await {
            Ok(Some(assignment)) => assignment,
            Ok(None) => return Ok(Status::unavailable("the curator ended the stream")),
            Err(status) => return Ok(status),
        };
        log::debug!("assigned the roles {:?}", assignment.roles);
        let take = |saved: &mut _| {
            *saved = SavedMembership { assignment: Some(assignment), ..std::mem::take(saved) };
            directory::forget_settled_moves(saved);
        };
        agent.save(take).await?;
        agent.heard.send_if_modified(|heard| !std::mem::replace(heard, true));
        set_log_level(agent.settings());
    }
}
