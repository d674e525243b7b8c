//! Between gRPC's statuses and shardwire's failures, and gRPC's way to write a timeout.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use shardwire::{Code, Failure};
use tonic::Status;

/// The detail in which a failure keeps the gRPC code that it stands for.
const GRPC_CODE: &str = "grpc-status";

/// gRPC's limit on the digits of a timeout. It also keeps the arithmetic below from overflowing.
const MAX_TIMEOUT_DIGITS: usize = 8;

/// The gRPC status for a failure, which it keeps as its source.
pub fn status_of(failure: Failure) -> Status {
    let code = match failure.detail(GRPC_CODE) {
        Some(number) => tonic::Code::from_bytes(number.as_bytes()),
        None => grpc_code_of(failure.code()),
    };
    // A failure must never pass for the end of a whole response.
    let code = if code == tonic::Code::Ok { tonic::Code::Unknown } else { code };
    let mut status = Status::new(code, failure.to_string());
    status.set_source(Arc::new(failure));
    status
}

/// The failure for a gRPC status. Observers and counters need one, since they know only failures.
pub fn failure_of(code: tonic::Code, message: &str) -> Failure {
    use tonic::Code::*;
    let failure = match code {
        Cancelled => Failure::permanent(Code::CANCELLED, message),
        InvalidArgument | OutOfRange => Failure::permanent(Code::INVALID_REQUEST, message),
        DeadlineExceeded => Failure::temporary(Code::TIMED_OUT, message),
        NotFound => Failure::permanent(Code::NOT_FOUND, message),
        AlreadyExists | FailedPrecondition | Aborted => Failure::permanent(Code::CONFLICT, message),
        PermissionDenied | Unauthenticated => Failure::permanent(Code::DENIED, message),
        ResourceExhausted => Failure::temporary(Code::OVER_BUDGET, message),
        Unimplemented => Failure::permanent(Code::UNKNOWN_ACTION, message),
        Unavailable => Failure::temporary(Code::UNAVAILABLE, message),
        Ok | Unknown | Internal | DataLoss => Failure::permanent(Code::INTERNAL, message),
    };
    failure.with_detail(GRPC_CODE, i32::from(code))
}

/// Reads a `grpc-timeout`: up to eight digits, and a unit.
pub fn parse_timeout(value: &HeaderValue) -> Option<Duration> {
    let (unit, digits) =
        value.as_bytes().split_last().filter(|(_, digits)| digits.len() <= MAX_TIMEOUT_DIGITS)?;
    let count: u64 = str::from_utf8(digits).ok()?.parse().ok()?;
    match unit {
        b'H' => Some(Duration::from_secs(count * 3600)),
        b'M' => Some(Duration::from_secs(count * 60)),
        b'S' => Some(Duration::from_secs(count)),
        b'm' => Some(Duration::from_millis(count)),
        b'u' => Some(Duration::from_micros(count)),
        b'n' => Some(Duration::from_nanos(count)),
        _ => None,
    }
}

fn grpc_code_of(code: Code) -> tonic::Code {
    match code {
        Code::UNAVAILABLE
        | Code::CONNECTION_LOST
        | Code::DRAINING
        | Code::CORRUPT
        | Code::INCOMPATIBLE => tonic::Code::Unavailable,
        Code::OVER_BUDGET | Code::TOO_LARGE => tonic::Code::ResourceExhausted,
        Code::TIMED_OUT => tonic::Code::DeadlineExceeded,
        Code::UNKNOWN_ACTION | Code::UNSUPPORTED => tonic::Code::Unimplemented,
        Code::CANCELLED => tonic::Code::Cancelled,
        Code::DENIED => tonic::Code::PermissionDenied,
        Code::INVALID_REQUEST => tonic::Code::InvalidArgument,
        Code::NOT_FOUND => tonic::Code::NotFound,
        Code::CONFLICT => tonic::Code::Aborted,
        Code::BLOCKED => tonic::Code::FailedPrecondition,
        Code::INTERNAL | Code::PROTOCOL | Code::BAD_MESSAGE => tonic::Code::Internal,
        _ => tonic::Code::Unknown,
    }
}
