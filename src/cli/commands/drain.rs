//! `larder drain` asks Envoy to drain its listeners. The command exists because neither Envoy's
//! distroless image nor larder's has another program that can send a POST.

use std::process::ExitCode;

use anyhow::{Context, ensure};
use axum::http::Method;

use crate::{cli::client::send, config::Address};

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// Envoy's admin interface: ADDRESS:PORT or unix:PATH
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9901")]
    admin: Address,
}

pub(in crate::cli) async fn run(Args { admin }: Args) -> anyhow::Result<ExitCode> {
    // With `skip_exit`, Envoy goes on accepting clients that do not yet know that the pod is
    // stopping.
    let (status, _) =
        send(&admin, Method::POST, "/drain_listeners?graceful&skip_exit").await.with_context(
            || format!("no Envoy answers on {admin}; give its admin address as --admin"),
        )?;
    ensure!(status.is_success(), "{admin} answered {status}; is it Envoy's admin interface?");
    Ok(ExitCode::SUCCESS)
}
