//! Retires a dialled connection that has been idle, or open, for as long as its settings allow.

use std::time::{Duration, Instant};

use futures_util::future::{join, pending};
use tokio::time::sleep;

use super::connection::CallerConnection;
use crate::connection::{Config, ConnectionStatus};

/// How often a connection is checked within its `max_idle`. Checking costs its calls nothing,
/// whereas recording the time of each call would.
const LOOKS: u32 = 2;

pub(super) fn is_wanted(config: &Config) -> bool {
    config.max_idle.min(config.max_connection_age) != Duration::MAX
}

/// Never ends: the connection's driver does, once its calls have.
pub(super) async fn watch<Never>(connection: &CallerConnection, config: &Config) -> Never {
    let when_old = async {
        sleep(config.max_connection_age).await;
        while connection.status() == ConnectionStatus::Greeting {
            sleep(config.max_connection_age).await;
        }
        connection.expire();
    };
    join(when_old, retire_when_idle(connection, config.max_idle)).await;
    pending().await
}

async fn retire_when_idle(connection: &CallerConnection, max_idle: Duration) {
    let (mut seen, mut same_looks): (Option<Instant>, _) = (None, 0);
    while same_looks < LOOKS {
        sleep(max_idle / LOOKS).await;
        let idle_since = connection.update(|it| it.idle_since().filter(|_| it.is_usable()));
        same_looks = if idle_since.is_some() && idle_since == seen { same_looks + 1 } else { 0 };
        seen = idle_since;
    }
    connection.expire();
}
