#include "tests/server/fuzz/script.h"

#include <bit>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "google/protobuf/reflection.h"
#include "google/protobuf/text_format.h"
#include "winnow/read_file.h"

namespace winnow::fuzz {
namespace {

using Field = google::protobuf::FieldDescriptor;
using wire::Message;

constexpr int64_t kLargestPacked = 256 << 10;

double Real(Bytes& bytes) {
  using Limits = std::numeric_limits<double>;
  constexpr std::array kOdd = {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity(),
                               Limits::max(), Limits::denorm_min()};
  const size_t choice = bytes.Below(16);
  return choice < kOdd.size() ? kOdd[choice]
                              : static_cast<double>(static_cast<int64_t>(bytes.Number())) / 16;
}

// A value for a field that is no message, in the text format.
std::string Value(const Field& field, Bytes& bytes) {
  switch (field.cpp_type()) {
    case Field::CPPTYPE_BOOL:
      return absl::StrCat(bytes.Below(2));
    case Field::CPPTYPE_ENUM:
      return absl::StrCat(bytes.Below(9));
    case Field::CPPTYPE_DOUBLE:
      return absl::StrCat(Real(bytes));
    case Field::CPPTYPE_INT32:
      return absl::StrCat(static_cast<int32_t>(bytes.Number()));
    case Field::CPPTYPE_UINT32:
      return absl::StrCat(static_cast<uint32_t>(bytes.Number()));
    case Field::CPPTYPE_UINT64:
      return absl::StrCat(bytes.Number());
    case Field::CPPTYPE_STRING: {
      if (field.name() != "data") return absl::StrCat("'#", bytes.Below(16), "'");
      std::string numbers;
      for (int n = bytes.Below(8); n >= 0; --n) {
        absl::StrAppend(&numbers, " ", static_cast<int64_t>(bytes.Number()));
      }
      return absl::StrCat("'", numbers, "'");
    }
    default:
      return absl::StrCat(static_cast<int64_t>(bytes.Number()));
  }
}

// Visits each field that is set, at any depth.
void Walk(Message& message, absl::FunctionRef<void(Message&, const Field&)> visit) {
  const auto& reflection = *message.GetReflection();
  std::vector<const Field*> fields;
  reflection.ListFields(message, &fields);
  for (const Field* field : fields) {
    visit(message, *field);
    if (wire::IsOneMessage(field)) {
      Walk(*reflection.MutableMessage(&message, field), visit);
    } else if (field->message_type() != nullptr) {
      for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
        Walk(*reflection.MutableRepeatedMessage(&message, field, i), visit);
      }
    }
  }
}

void Pack(v1::Tensor& tensor) {
  const int64_t size = wire::ExpectedBytes(tensor, "").value_or(0);
  const std::vector<std::string> words = absl::StrSplit(tensor.data(), ' ', absl::SkipEmpty());
  if (size > kLargestPacked || words.empty()) return;
  std::string data;
  const auto add = [&](auto value) {
    data.append(reinterpret_cast<const char*>(&value), sizeof value);
  };
  for (size_t i = 0; std::ssize(data) < size; ++i) {
    const int64_t number = std::strtoll(words[i % words.size()].c_str(), nullptr, 10);
    switch (tensor.dtype()) {
      case v1::D_TYPE_FLOAT32:
        add(static_cast<float>(number));
        break;
      case v1::D_TYPE_FLOAT64:
        add(static_cast<double>(number));
        break;
      case v1::D_TYPE_INT64:
        add(number);
        break;
      case v1::D_TYPE_INT32:
        add(static_cast<int32_t>(number));
        break;
      case v1::D_TYPE_UINT8:
        add(static_cast<uint8_t>(number));
        break;
      default:
        add(static_cast<uint16_t>(std::bit_cast<uint32_t>(static_cast<float>(number)) >> 16));
    }
  }
  tensor.set_data(std::move(data));
}

}  // namespace

uint8_t Bytes::Byte() {
  if (data_.empty()) return 0;
  return std::exchange(data_, data_.subspan(1)).front();
}

uint64_t Bytes::Number() {
  const int kind = Below(4);
  if (kind < 2) return kind == 0 ? Byte() : 8 * Byte();
  const uint64_t power = uint64_t{1} << Below(64);
  const uint64_t near = power + Below(33) - 16;
  return kind == 2 ? near : -near;
}

const std::vector<v1::SessionRequest>& ValidCalls() {
  static const auto kCalls = [] {
    std::vector<v1::SessionRequest> calls;
    const std::string text = *ReadSetting("calls", WINNOW_FUZZ_CALLS);
    for (const absl::string_view paragraph : absl::StrSplit(text, "\n\n")) {
      if (!google::protobuf::TextFormat::ParseFromString(std::string(paragraph),
                                                         &calls.emplace_back()))
        std::abort();
    }
    return calls;
  }();
  return kCalls;
}

void Mutate(Message& message, Bytes& bytes) {
  const auto& type = *message.GetDescriptor();
  const auto& reflection = *message.GetReflection();
  if (type.field_count() == 0) return;
  const Field* field = type.field(bytes.Below(type.field_count()));
  // Another body would be an empty call.
  if (&type == v1::SessionRequest::descriptor() && field->real_containing_oneof() != nullptr) {
    field = wire::BodyField(message);
  }
  if (field == nullptr || bytes.Below(16) == 15) {
    if (field != nullptr) reflection.ClearField(&message, field);
    return;
  }
  if (wire::IsOneMessage(field)) return Mutate(*reflection.MutableMessage(&message, field), bytes);

  // One of a list's elements, or a new one after them.
  const int size = field->is_repeated() ? reflection.FieldSize(message, field) : 0;
  const int index = bytes.Below(size + 1);
  if (field->message_type() != nullptr) {
    Message& element = index < size ? *reflection.MutableRepeatedMessage(&message, field, index)
                                    : *reflection.AddMessage(&message, field);
    if (index == size && size > 0)
      element.CopyFrom(reflection.GetRepeatedMessage(message, field, 0));
    return Mutate(element, bytes);
  }
  if (!google::protobuf::TextFormat::ParseFieldValueFromString(Value(*field, bytes), field,
                                                               &message))
    std::abort();
  if (index < size) {
    reflection.SwapElements(&message, field, index, size);
    reflection.RemoveLast(&message, field);
  }
}

void Complete(Message& message, const std::vector<std::string>& handles) {
  const auto resolve = [&](const std::string& text) {
    const bool refers = text.starts_with('#') && !handles.empty();
    return refers ? handles[std::strtoul(&text[1], nullptr, 10) % handles.size()] : text;
  };
  Walk(message, [&](Message& owner, const Field& field) {
    const auto& reflection = *owner.GetReflection();
    if (field.containing_type() == v1::Tensor::descriptor() && field.name() == "data") {
      Pack(static_cast<v1::Tensor&>(owner));
    } else if (field.type() == Field::TYPE_STRING && field.is_repeated()) {
      const auto list = reflection.GetMutableRepeatedFieldRef<std::string>(&owner, &field);
      for (int i = 0; i < list.size(); ++i) list.Set(i, resolve(list.Get(i)));
    } else if (field.type() == Field::TYPE_STRING) {
      reflection.SetString(&owner, &field, resolve(reflection.GetString(owner, &field)));
    }
  });
}

void CollectHandles(Message& reply, std::vector<std::string>& handles) {
  Walk(reply, [&](Message& owner, const Field& field) {
    if (field.name() == "handle")
      handles.push_back(owner.GetReflection()->GetString(owner, &field));
  });
}

}  // namespace winnow::fuzz
