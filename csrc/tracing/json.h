#pragma once

#include <cstdio>
#include <string>
#include <string_view>

namespace mixcomm {

inline std::string json_string(std::string_view text) {
  std::string json = "\"";
  for (const unsigned char byte : text) {
    char escaped[8];
    std::snprintf(escaped, sizeof escaped, "\\u%04x", byte);
    json += byte < ' ' || byte == '"' || byte == '\\' ? escaped : std::string(1, byte);
  }
  return json + '"';
}

}  // namespace mixcomm
