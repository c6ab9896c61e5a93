#pragma once

#include "control/group.h"
#include "core/call.h"

namespace mixcomm {

// Returns once every rank is known to have entered the same call as this one; else throws.
// For libraries, which compare nothing themselves.
void await_agreement(Group& group, const Call& call);

}  // namespace mixcomm
